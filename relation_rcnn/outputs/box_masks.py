"""Masks that stay in their boxes until they are needed, since each has its image's size."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from detectron2.layers import paste_masks_in_image
from detectron2.structures import Instances
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .detections import DetectionArrays, coco_results

MAX_PASTED_BYTES = 2**28  # of one image's masks


class BoxMasks:
    """Stands in for a bool tensor of N masks, (N, H, W), and holds only the mask head's output.

    `masks[i]` and iterating paste one mask at a time, and any other index gives fewer `BoxMasks`.
    All else that a tensor offers, such as `masks.numpy()`, pastes them all first.

    Args:
        chances: (N, M, M), each over its box.
        boxes: (N, 4), in the image's pixels.
        size: H and W.
    """

    dtype, ndim = torch.bool, 3

    def __init__(self, chances: Tensor, boxes: Tensor, size: Sequence[int]) -> None:
        self.chances, self.boxes = chances.float(), boxes.clone()
        self.shape, self.device = torch.Size([len(boxes), *size]), boxes.device

    @classmethod
    def cat(cls, parts: Sequence["BoxMasks"]) -> "BoxMasks":
        chances, boxes = zip(*((part.chances, part.boxes) for part in parts))
        return cls(torch.cat(chances), torch.cat(boxes), parts[0].shape[1:])

    def pasted(self) -> Tensor:
        """All the masks: (N, H, W)."""
        return paste_masks_in_image(self.chances, self.boxes, tuple(self.shape[1:])).bool()

    def to(self, *args: Any, **options: Any) -> Any:
        wanted = self.boxes.new_empty(0, dtype=self.dtype).to(*args, **options)
        if wanted.dtype != self.dtype:
            return self.pasted().to(wanted)
        device = wanted.device
        return BoxMasks(self.chances.to(device), self.boxes.to(device), self.shape[1:])

    def cpu(self) -> "BoxMasks":
        return self.to("cpu")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            first, rest = self[index[0]], index[1:]
            return first.pasted()[(slice(None), *rest)] if first.ndim == 3 else first[rest]
        chances, boxes = self.chances[index], self.boxes[index]
        if boxes.ndim == 1:
            return BoxMasks(chances[None], boxes[None], self.shape[1:]).pasted()[0]
        return BoxMasks(chances, boxes, self.shape[1:])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return f"BoxMasks(shape={tuple(self.shape)})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.pasted(), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.cpu().pasted().numpy(), dtype)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: Any = (), options: Any = None
    ) -> Any:
        args, options = tree_map_only(cls, cls.pasted, (args, options or {}))
        return function(*args, **options)


def _on_pasted(name: str) -> Callable[..., Any]:
    return lambda masks, *others: getattr(masks.pasted(), name)(*others)


for _name in ("and", "or", "xor", "invert", "eq", "ne", "gt", "mul", "rmul"):
    setattr(BoxMasks, f"__{_name}__", _on_pasted(f"__{_name}__"))  # operators skip `__getattr__`


def paste_if_small(found: Instances) -> None:
    """Turn `BoxMasks` into a tensor, if that takes no more than MAX_PASTED_BYTES."""
    masks = found.get_fields().get("pred_masks")
    if isinstance(masks, BoxMasks) and masks.shape.numel() <= MAX_PASTED_BYTES:
        found.pred_masks = masks.pasted()


def as_arrays(found: Instances) -> DetectionArrays:
    """The detections in NumPy, with `BoxMasks` as their chances. Memory on the CPU is shared."""
    masks, keypoints = map(found.get_fields().get, ("pred_masks", "pred_keypoints"))
    if masks is not None:
        masks = masks.chances if isinstance(masks, BoxMasks) else masks.bool()
    if keypoints is not None:
        keypoints = keypoints.float()  # NumPy has no bfloat16
    fields = found.pred_boxes.tensor, found.scores.float(), found.pred_classes, masks, keypoints
    arrays: list[Any] = [None if x is None else x.detach().cpu().numpy() for x in fields]
    return DetectionArrays(found.image_size, *arrays)


def coco_records(found: Instances, image_id: Any) -> list[dict[str, Any]]:
    """As Detectron2's `instances_to_coco_json`, with no mask pasted into the whole image."""
    return coco_results(as_arrays(found), image_id)
