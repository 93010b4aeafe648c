"""Test-time augmentation whose views are merged by the model's own post-processor."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNNWithTTA, PanopticFPN
from detectron2.structures import Instances
from fvcore.transforms import HFlipTransform, TransformList
from torch import Tensor, nn

from ..errors import InputError
from ..layers.constants import constant
from ..layers.predictions import Predictions
from .guard import require_rcnn
from .roi_heads import RelationROIHeads, predict_boxes, to_instances


class RelationRCNNWithTTA(GeneralizedRCNNWithTTA):
    """Pools what each view detects, with the box head's scores, and post-processes it again.

    In a mirrored view, the classes are swapped as INPUT.MIRRORED_CLASSES says.
    """

    def __init__(self, cfg: CfgNode, model: nn.Module) -> None:
        if cfg.MODEL.KEYPOINT_ON:
            raise InputError("Detectron2 has no test-time augmentation (TEST.AUG) for keypoints.")
        require_rcnn(cfg, "TEST.AUG")
        if isinstance(model, PanopticFPN):
            raise InputError("Detectron2 has no test-time augmentation (TEST.AUG) for PanopticFPN.")
        if not isinstance(model.roi_heads, RelationROIHeads):
            raise InputError("TEST.AUG needs MODEL.ROI_HEADS.NAME RelationROIHeads.")
        super().__init__(cfg, model, batch_size=1)  # padding would change the detections
        self._mirrored = mirrored_classes(cfg)

    def _get_augmented_boxes(
        self, views: list[dict[str, Any]], transforms: list[Any]
    ) -> tuple[Predictions, None, None]:
        parts, ious = [], []
        for view, transform in zip(views, transforms):
            predictions = predict_boxes(self.model, view)
            found = self.model.roi_heads.postprocessor(predictions)
            rows, classes = found.rows, found.classes
            own_class = F.one_hot(self._across(transform, classes), predictions.scores.shape[1])
            if predictions.iou is not None:
                ious.append(predictions.iou[rows])
            parts.append(
                (
                    _undo(transform, predictions.at(rows, classes).boxes)[:, None],
                    predictions.scores[rows, classes][:, None] * own_class,
                    predictions.features[rows],
                    _undo(transform, predictions.proposals[rows]),
                )
            )
        boxes, scores, features, proposals = map(torch.cat, zip(*parts))
        corner = constant([views[0]["width"], views[0]["height"]], boxes)
        iou = torch.cat(ious) if ious else None
        return Predictions(boxes, scores, features, proposals, corner, iou), None, None

    def _merge_detections(
        self, pooled: Predictions, _scores: None, _classes: None, size: tuple[int, int]
    ) -> Instances:
        merged = to_instances(self.model.roi_heads.postprocessor(pooled), size)
        merged.pred_boxes.clip(size)
        return merged

    def _rescale_detected_boxes(
        self, views: list[dict[str, Any]], merged: Instances, transforms: list[Any]
    ) -> list[Instances]:
        in_views = super()._rescale_detected_boxes(views, merged, transforms)
        for found, transform in zip(in_views, transforms):  # the mask head works by class
            found.pred_classes = self._across(transform, found.pred_classes)
        return in_views

    def _across(self, transform: Any, classes: Tensor) -> Tensor:
        """An image's classes in its view, or the view's in the image."""
        return self._mirrored.to(classes)[classes] if mirrors(transform) else classes


def mirrored_classes(cfg: CfgNode) -> Tensor:
    """Each class's index in a mirrored image: (K,)."""
    own = list(range(cfg.MODEL.ROI_HEADS.NUM_CLASSES))
    swapped = list(cfg.INPUT.MIRRORED_CLASSES) or own
    in_range = len(swapped) == len(own) and all(type(i) is int and i in own for i in swapped)
    if not in_range or [swapped[index] for index in swapped] != own:
        raise InputError(
            f"INPUT.MIRRORED_CLASSES is {tuple(swapped)}; it must give an index for each of the "
            f"{len(own)} classes, and swap them in pairs."
        )
    return torch.tensor(swapped)


def mirrors(transforms: TransformList) -> bool:
    """Whether these transforms swap an image's left and right."""
    return sum(isinstance(step, HFlipTransform) for step in transforms.transforms) % 2 == 1


def _undo(transform: Any, boxes: Tensor) -> Tensor:
    return torch.from_numpy(transform.inverse().apply_box(boxes.cpu().numpy())).to(boxes)
