"""Masks that stay in their boxes until they are needed, since each has its image's size."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cv2
import numpy as np
import pycocotools.mask
import torch
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.layers import paste_masks_in_image
from detectron2.structures import Instances
from torch import Tensor
from torch.utils._pytree import tree_map_only

MAX_PASTED_BYTES = 2**28  # of one image's masks
BAND_PIXELS = 2**21  # pasted at once, at about 16 bytes each

Crop = tuple[tuple[slice, slice], np.ndarray]  # rows and columns of an image, and a mask there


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

    def crop(self, index: int) -> Crop:
        """One mask, only where its box is."""
        chances, box = self.chances[index, None].cpu(), self.boxes[index, None].cpu()
        left, top = (box[0, :2].floor() - 1).clamp(min=0).int().tolist()
        right, bottom = (box[0, 2:].ceil() + 1).int().tolist()
        width = min(right, self.shape[2]) - left
        mask = np.empty((min(bottom, self.shape[1]) - top, width), bool)
        step = max(BAND_PIXELS // width, 1)
        for row in range(0, len(mask), step):
            band, moved = mask[row : row + step], box - torch.tensor([left, top + row] * 2)
            band[:] = paste_masks_in_image(chances, moved, band.shape)[0].numpy()
        return np.s_[top : top + len(mask), left : left + width], mask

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


def mask_crops(found: Instances) -> Iterator[Crop]:
    """Each detection's mask, cut to the part of the image that holds it."""
    masks = found.pred_masks
    for index in range(len(found)):
        if isinstance(masks, BoxMasks):
            yield masks.crop(index)
        else:
            mask = masks[index].bool().cpu().numpy()
            left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
            place = np.s_[top : top + height, left : left + width]
            yield place, mask[place]


def coco_records(found: Instances, image_id: Any) -> list[dict[str, Any]]:
    """The detections as COCO's results. A mask's time goes by its own size, not the image's."""
    fields = {name: value for name, value in found.get_fields().items() if name != "pred_masks"}
    # Indexing copies: Detectron2's converter shifts keypoints in place.
    unmasked = Instances(found.image_size, **fields).to("cpu")[torch.arange(len(found))]
    records = instances_to_coco_json(unmasked, image_id)
    for record, crop in zip(records, mask_crops(found) if found.has("pred_masks") else ()):
        record["segmentation"] = _run_lengths(crop, *found.image_size)
    return records


def _run_lengths(crop: Crop, height: int, width: int) -> dict[str, Any]:
    (rows, columns), mask = crop
    x, y = np.diff(mask.T, prepend=False, append=False).nonzero()
    changes, counts = np.unique((x + columns.start) * height + y + rows.start, return_counts=True)
    changes = changes[(counts == 1) & (changes < height * width)]  # a run may go on in a new column
    runs = np.diff(changes, prepend=0, append=height * width).tolist()
    code = pycocotools.mask.frPyObjects({"size": [height, width], "counts": runs}, height, width)
    return code | {"counts": code["counts"].decode()}
