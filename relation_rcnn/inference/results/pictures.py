"""The pictures that need a PyTorch model's insides: the stock result beside ours, and relations."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2.structures import Instances
from torchvision.ops import nms

from ...errors import InputError
from ...layers import RelationModule
from ...layers.predictions import Predictions
from ...modeling import NMS
from ...modeling.roi_heads import to_instances
from ...outputs.box_masks import as_arrays
from ...outputs.detections import DetectionArrays, draw_detections
from ...outputs.drawing import draw_boxes
from ...outputs.panels import grid, thumbnail, title_bar
from ..detector import Detector
from ..headroom import DETECTIONS, MAX_DETECTIONS
from ..streaming import BaseDetector
from ..torch_backend import TorchBackend

PANELS = 12  # detections whose relations are drawn
PANEL_SIDE = 560
RELATED = 3  # boxes drawn for each of them


class Pictures:
    """Plans an image's pictures from what the model has just computed for it.

    Args:
        wanted: tells which detections to show.
    """

    def __init__(
        self,
        detector: BaseDetector[Any],
        wanted: Callable[[DetectionArrays], np.ndarray],
        *,
        show_relations: bool,
        compare: bool,
    ) -> None:
        self._wanted = wanted
        self._names = detector.class_names
        self._nms = None
        self._seen: dict[str, Any] = {}
        if detector.tile:
            raise InputError(
                "--show-relations and --compare show one run of the model, so they need --tile 0."
            )
        backend = detector.backend
        heads = (
            getattr(backend.model, "roi_heads", None) if isinstance(backend, TorchBackend) else None
        )
        if heads is None or not hasattr(heads, "postprocessor"):
            raise InputError(
                "--show-relations and --compare need a PyTorch checkpoint, RelationROIHeads "
                "and no test-time augmentation."
            )
        assert isinstance(detector, Detector)
        cfg = detector.cfg
        backend.batch_size, self._context = 1, backend.context
        for model in backend.models:
            model.register_forward_hook(lambda ran, *_: self._seen.update(model=ran))
            self._watch("heads", model.roi_heads)
            self._watch("postprocessor", model.roi_heads.postprocessor)
        if compare:
            refined = heads.refiner is not None and heads.refiner.fitted
            if cfg.MODEL.POSTPROCESSOR.NAME != "LearnedNMS" and not refined:
                raise InputError("--compare needs a learned NMS or a fitted refiner.")
            self._nms = NMS(cfg)
            if DETECTIONS not in detector.overridden:
                self._nms.detections_per_image = MAX_DETECTIONS
        if show_relations:
            if _last_relation(backend.model) is None:
                raise InputError("--show-relations needs MODEL.ROI_BOX_HEAD.NAME RelationBoxHead.")
            for model in backend.models:
                self._watch("relation", _last_relation(model))

    def plan(
        self, image: np.ndarray, found: DetectionArrays, *, fixed_size: bool = False
    ) -> dict[str, Callable[[], np.ndarray]]:
        """For each suffix of a file's name, a function that draws it and may run on any thread."""
        plans: dict[str, Callable[[], np.ndarray]] = {}
        if "relation" in self._seen:
            count = PANELS if fixed_size else None
            plans[".relations"] = partial(_relation_panels, image, self._related(image), count)
        if self._nms is not None:  # last, as it runs the relation modules again
            greedy = as_arrays(self._shown(image, self._nms(self._unfiltered())))
            plans[".compare"] = partial(self._side_by_side, image, greedy, found)
        return plans

    def _unfiltered(self) -> Predictions:
        """What the box head gives for all of the image's proposals, as in a stock model."""
        model, (_, features, proposals, *_) = self._seen["model"], self._seen["heads"][0]
        heads = model.roi_heads
        own, heads.proposal_filter = getattr(heads, "proposal_filter", None), None
        try:
            with torch.inference_mode(), self._context(model):
                return heads.predict(features, proposals)[0]
        finally:
            heads.proposal_filter = own

    def _watch(self, name: str, module: torch.nn.Module) -> None:
        module.register_forward_hook(lambda _, args, out: self._seen.update({name: (args, out)}))

    def _scale(self, image: np.ndarray) -> torch.Tensor:
        height, width = self._seen["heads"][0][0].image_sizes[0]
        return torch.tensor([image.shape[1] / width, image.shape[0] / height] * 2)

    def _shown(self, image: np.ndarray, detections: Any) -> Instances:
        boxes = detections.boxes.cpu() * self._scale(image)
        found = to_instances(detections._replace(boxes=boxes), image.shape[:2])
        found.rows = detections.rows
        return found.to("cpu")[torch.from_numpy(self._wanted(as_arrays(found)))]

    def _side_by_side(
        self, image: np.ndarray, greedy: DetectionArrays, learned: DetectionArrays
    ) -> np.ndarray:
        panels = []
        for title, found in (("Stock boxes and NMS", greedy), ("Relation R-CNN", learned)):
            width = image.shape[1]
            bar = title_bar(f"{title}, boxes: {len(found)}", width, max(width / 700, 0.4))
            panels.append(np.vstack([bar, draw_detections(image, found, self._names)]))
        return np.hstack(panels)

    def _related(self, image: np.ndarray) -> list[tuple[np.ndarray, list[str]]]:
        """For each detection: its box, then the distinct boxes that it attended to most."""
        found = self._shown(image, self._seen["postprocessor"][1])[:PANELS]
        features, pairs = self._seen["relation"][0]
        model, rows = self._seen["model"], found.rows.to(features.device)
        with self._context(model):
            weights = _last_relation(model).attention(features, pairs, rows)
        proposals = pairs.boxes.cpu() * self._scale(image)
        related = []
        for index, weight in enumerate(weights.float().amax(dim=0).cpu()):
            one = found[index]
            weight[one.rows] = 2  # its own proposal wins the NMS, and takes its duplicates with it
            best = nms(proposals, weight, 0.5)[1 : 1 + RELATED]
            labels = [f"{self._names[one.pred_classes.item()]} {one.scores.item():.0%}"]
            labels += [f"attention {value:.2f}" for value in weight[best].tolist()]
            related.append((torch.cat([one.pred_boxes.tensor, proposals[best]]).numpy(), labels))
        return related


def _last_relation(model: Any) -> Any:
    modules = [m for m in model.roi_heads.box_head.modules() if isinstance(m, RelationModule)]
    return modules[-1] if modules else None


def _relation_panels(
    image: np.ndarray, related: list[tuple[np.ndarray, list[str]]], count: int | None
) -> np.ndarray:
    small, scale = thumbnail(image, PANEL_SIDE)
    panels = [
        draw_boxes(small, boxes * scale, labels, [0] + [1] * (len(boxes) - 1))
        for boxes, labels in related
    ]
    return grid(panels or [small], count)
