"""Detecting on all the windows of a large image."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from ...errors import InputError
from ...modeling import NMS
from ...modeling.crowds import THRESHOLDS, limits_of, under
from ...outputs.box_masks import BoxMasks
from ..onnx_backend import OnnxBackend
from ..read_ahead import ahead
from ..rescaling import Output
from ..torch_backend import TorchBackend
from .agreement import CUT, Views, merge
from .close_ups import close_ups
from .windows import Window, covering, native_side, trained_zoom

SHAPES = "pred_masks", "pred_keypoints"
EVIDENCE = "features", "proposals", "iou"  # what a learned NMS reads, beside boxes and scores


class Tiler:
    """Runs a back end on tiles, the whole image and close-ups, and merges what they give.

    Args:
        side: of the smallest tiles, in the image's pixels.

    Attributes:
        limit: the limit that a tile of the latest image reached, if one did.
    """

    def __init__(self, cfg: CfgNode, backend: TorchBackend | OnnxBackend, side: int) -> None:
        if cfg.TEST.AUG.ENABLED and cfg.MODEL.MASK_ON:
            raise InputError("Masks on tiles need TEST.AUG.ENABLED False.")
        self.side = side
        self.limit: str | None = None
        self._cfg, self._backend, self._native = cfg, backend, native_side(cfg.INPUT)
        self._models = backend.models if isinstance(backend, TorchBackend) else []
        # A caller may raise these for a crowded image, though each of its tiles holds little.
        limits = limits_of(self._models[0]) if self._models else {}
        self._limits = {name: value for name, value in limits.items() if name not in THRESHOLDS}

    def __call__(self, image: np.ndarray) -> Output:
        """The merged `instances`, on the model's device, and the whole image's other outputs."""
        size = image.shape[0], image.shape[1]
        device = torch.device(self._cfg.MODEL.DEVICE if self._models else "cpu")
        windows, self.limit = covering(*size, self.side), None
        with torch.inference_mode():
            pooled, whole = self._pooled(image, windows)
            if closer := close_ups(pooled, self.side, trained_zoom(self._cfg.INPUT)):
                pooled = _joined([pooled, self._pooled(image, closer, len(windows))[0]])
            views = Views.of(torch.tensor(windows + closer).float(), torch.tensor(size[::-1]))
            scale = self._native / self.side
            merged, best = merge(pooled, views, self._postprocessor(), device, scale)
            for name in filter(pooled.has, SHAPES):
                merged.set(name, pooled.get(name)[best])
        return whole | {"instances": merged.to(device)}

    def _pooled(
        self, image: np.ndarray, windows: list[Window], first: int = 0
    ) -> tuple[Instances, Output]:
        """The detections that their window's edge does not cut, and the last window's output.

        Args:
            first: the first window's number, for the detections' `view`.
        """
        size = image.shape[:2]
        parts: list[Instances] = []
        for window, output in zip(windows, self._outputs(image, windows), strict=True):
            self.limit = self.limit or self._backend.limit_reached(output["instances"])
            found = _in_image(output["instances"].to("cpu"), window, size)
            found.view = torch.full([len(found)], first + len(parts))
            view = Views.of(torch.tensor([window]).float(), torch.tensor(size[::-1]))
            uncut = view.margin(found.pred_boxes.tensor) > CUT
            parts.append(found[uncut & found.pred_boxes.nonempty() & (found.scores > 0)])
        return _joined(parts), output

    def _outputs(self, image: np.ndarray, windows: list[Window]) -> Iterator[Output]:
        backend, whole = self._backend, Window(0, 0, image.shape[1], image.shape[0])

        def prepare(window: Window) -> Any:
            # The whole image is not square, and keeps more pixels along its longer side.
            longest = max(self.side, self._native) * (2 if window == whole else 1)
            return backend.prepare(window.cut(image, max(window.width, window.height) / longest))

        inputs = ahead(prepare, windows, 2 * backend.batch_size)
        while batch := list(islice(inputs, backend.batch_size)):
            with ExitStack() as stack:
                if self._models:
                    stack.enter_context(under(self._limits, self._models[0]))
                    stack.enter_context(_with_evidence(self._models))
                outputs = backend.detect(batch)
            yield from outputs

    def _postprocessor(self) -> Any:
        """The model's own or, for a model with none to call, NMS."""
        if self._models and (own := _postprocessor_of(self._models[0])):
            return own
        model = self._cfg.MODEL
        head = model.RETINANET if model.META_ARCHITECTURE == "RetinaNet" else model.ROI_HEADS
        limits = limits_of(self._models[0]) if self._models else {}
        lowest = min((limits[n] for n in THRESHOLDS if n in limits), default=head.SCORE_THRESH_TEST)
        return NMS(iou_threshold=head.NMS_THRESH_TEST, score_threshold=lowest)


def _joined(parts: list[Instances]) -> Instances:
    """A part with no detections may lack some fields, so it counts only if all are empty."""
    return Instances.cat([part for part in parts if len(part)] or parts[-1:])


def _postprocessor_of(model: nn.Module) -> nn.Module | None:
    return getattr(getattr(model, "roi_heads", None), "postprocessor", None)


@contextmanager
def _with_evidence(models: list[Any]) -> Iterator[None]:
    """Within the context, detections carry EVIDENCE, with proposals as shares of the image."""
    seen: list[dict[str, Tensor]] = []

    def note(_: nn.Module, inputs: Any, found: Any) -> None:
        rows = inputs[0].take(found.rows)
        proposals = rows.proposals / rows.corner.repeat(2)
        values = rows.features.bfloat16(), proposals, rows.iou  # features are most of the memory
        seen.append({name: value for name, value in zip(EVIDENCE, values) if value is not None})

    def attach(_: nn.Module, inputs: Any, outputs: Any) -> None:
        for found, evidence in zip(reversed(outputs[0]), reversed(seen)):
            found.get_fields().update(evidence)

    with ExitStack() as hooks:
        if postprocessor := _postprocessor_of(models[0]):
            hooks.enter_context(postprocessor.register_forward_hook(note))
            for model in models:
                hooks.enter_context(model.roi_heads.register_forward_hook(attach))
        yield


def _in_image(found: Instances, window: Window, size: tuple[int, ...]) -> Instances:
    """A window's detections in the pixels of its image, whose height and width are `size`."""
    extent, start = torch.tensor([window.width, window.height] * 2), torch.tensor(window[:2] * 2)
    scale = extent / torch.tensor(found.image_size[::-1] * 2)
    boxes = found.pred_boxes.tensor * scale + start
    kept = filter(found.has, ("scores", "pred_classes", *EVIDENCE))
    moved = Instances(size, pred_boxes=Boxes(boxes.clone()), **{n: found.get(n) for n in kept})
    moved.pred_boxes.clip(size)
    moved.scores = moved.scores.float()
    if found.has("proposals"):
        moved.proposals = found.proposals * extent + start
    if found.has("pred_masks"):
        moved.pred_masks = BoxMasks(found.pred_masks.chances, boxes, size)
    if found.has("pred_keypoints"):
        moved.pred_keypoints = found.pred_keypoints.float().clone()
        moved.pred_keypoints[..., :2] = moved.pred_keypoints[..., :2] * scale[:2] + start[:2]
    return moved
