"""Test-time augmentation whose views are merged by the model's own post-processor."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNNWithTTA
from detectron2.structures import Instances
from torch import Tensor, nn

from ..errors import InputError
from ..layers.predictions import Predictions
from .roi_heads import RelationROIHeads, predict_boxes, to_instances


class RelationRCNNWithTTA(GeneralizedRCNNWithTTA):
    """Pools what each view detects, with the box head's scores, and post-processes it again."""

    def __init__(self, cfg: CfgNode, model: nn.Module) -> None:
        if cfg.MODEL.KEYPOINT_ON:
            raise InputError("Detectron2 has no test-time augmentation (TEST.AUG) for keypoints.")
        if not isinstance(model.roi_heads, RelationROIHeads):
            raise InputError("TEST.AUG needs MODEL.ROI_HEADS.NAME RelationROIHeads.")
        super().__init__(cfg, model, batch_size=1)  # padding would change the detections

    def _get_augmented_boxes(
        self, views: list[dict[str, Any]], transforms: list[Any]
    ) -> tuple[Predictions, None, None]:
        parts = []
        for view, transform in zip(views, transforms):
            predictions = predict_boxes(self.model, view)
            found = self.model.roi_heads.postprocessor(predictions)
            rows, classes = found.rows, found.classes
            own_class = F.one_hot(classes, predictions.scores.shape[1])
            parts.append(
                (
                    _undo(transform, predictions.at(rows, classes).boxes)[:, None],
                    predictions.scores[rows] * own_class,
                    predictions.features[rows],
                    _undo(transform, predictions.proposals[rows]),
                )
            )
        boxes, scores, features, proposals = map(torch.cat, zip(*parts))
        corner = boxes.new_tensor([views[0]["width"], views[0]["height"]])
        return Predictions(boxes, scores, features, proposals, corner), None, None

    def _merge_detections(
        self, pooled: Predictions, _scores: None, _classes: None, size: tuple[int, int]
    ) -> Instances:
        merged = to_instances(self.model.roi_heads.postprocessor(pooled), size)
        merged.pred_boxes.clip(size)
        return merged


def _undo(transform: Any, boxes: Tensor) -> Tensor:
    return torch.from_numpy(transform.inverse().apply_box(boxes.cpu().numpy())).to(boxes)
