"""Detecting on all the windows of a large image."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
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
from .spool import Spool
from .tile_sides import native_side
from .windows import Window, covering, trained_zoom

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
        with torch.inference_mode(), Spool() as spool:
            whole = self._detect(image, windows, spool)
            closer = close_ups(_pooled(spool, size), self.side, trained_zoom(self._cfg.INPUT))
            if closer:
                self._detect(image, closer, spool, len(windows))
            views = Views.of(torch.tensor(windows + closer).float(), torch.tensor(size[::-1]))
            evidence, scale = partial(spool.read, EVIDENCE), self._native / self.side
            pooled = _pooled(spool, size)
            merged, best = merge(pooled, evidence, views, self._postprocessor(), device, scale)
            if masks := spool.read(["mask_chances", "mask_boxes"], best):
                merged.pred_masks = BoxMasks(masks["mask_chances"], masks["mask_boxes"], size)
            merged.get_fields().update(spool.read(["pred_keypoints"], best))
        return whole | {"instances": merged.to(device)}

    def _detect(
        self, image: np.ndarray, windows: list[Window], spool: Spool, first: int = 0
    ) -> Output:
        """Add to `spool` the detections that their window's edge does not cut.

        Args:
            first: the first window's number, for the detections' `view`.

        Returns:
            The last window's output.
        """
        size = image.shape[:2]
        outputs = zip(windows, self._outputs(image, windows), strict=True)
        for number, (window, output) in enumerate(outputs, first):
            self.limit = self.limit or self._backend.limit_reached(output["instances"])
            fields = _in_image(output["instances"].to("cpu"), window, size)
            boxes, scores = fields["boxes"], fields["scores"]
            fields["view"] = torch.full([len(boxes)], number)
            view = Views.of(torch.tensor([window]).float(), torch.tensor(size[::-1]))
            kept = (view.margin(boxes) > CUT) & Boxes(boxes).nonempty() & (scores > 0)
            spool.append({name: rows[kept] for name, rows in fields.items()})
        return output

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


def _pooled(spool: Spool, size: tuple[int, int]) -> Instances:
    """All detections so far, with only their small fields."""
    fields = spool.read(["boxes", "scores", "pred_classes", "view"])
    return Instances(size, pred_boxes=Boxes(fields.pop("boxes")), **fields)


def _postprocessor_of(model: nn.Module) -> nn.Module | None:
    return getattr(getattr(model, "roi_heads", None), "postprocessor", None)


@contextmanager
def _with_evidence(models: list[Any]) -> Iterator[None]:
    """Within the context, detections carry EVIDENCE, with proposals as shares of the image."""
    seen: list[dict[str, Tensor]] = []

    def note(_: nn.Module, inputs: Any, found: Any) -> None:
        rows = inputs[0].take(found.rows)
        proposals = rows.proposals / rows.corner.repeat(2)
        values = rows.features, proposals, rows.iou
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


def _in_image(found: Instances, window: Window, size: tuple[int, ...]) -> dict[str, Tensor]:
    """A window's detections in the pixels of its image, whose height and width are `size`."""
    extent, start = torch.tensor([window.width, window.height] * 2), torch.tensor(window[:2] * 2)
    scale = extent / torch.tensor(found.image_size[::-1] * 2)
    boxes = found.pred_boxes.tensor * scale + start
    fields = {name: found.get(name) for name in filter(found.has, ("pred_classes", *EVIDENCE))}
    fields["boxes"] = boxes.clamp(min=0).minimum(torch.tensor(size[::-1] * 2))
    fields["scores"] = found.scores.float()
    if found.has("features"):  # they are most of what is held
        fields["features"] = found.features.bfloat16()
    if found.has("proposals"):
        fields["proposals"] = found.proposals * extent + start
    if found.has("pred_masks"):
        fields["mask_chances"], fields["mask_boxes"] = found.pred_masks.chances, boxes
    if found.has("pred_keypoints"):
        fields["pred_keypoints"] = points = found.pred_keypoints.float().clone()
        points[..., :2] = points[..., :2] * scale[:2] + start[:2]
    return fields
