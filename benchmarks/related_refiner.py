"""A refiner whose boxes attend to each other, and its control. The product's refiner has neither.

Both add the same layers to a fitted refiner. In the control, each box attends only to itself.
"""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from relation_rcnn.layers import RelationModule
from relation_rcnn.layers.boxes import pairwise_iou
from relation_rcnn.layers.candidates import least_covered
from relation_rcnn.layers.float32 import full_precision
from relation_rcnn.layers.geometry import init_local
from relation_rcnn.layers.refiner_network import (
    BINS,
    MIN_IOU,
    Correction,
    refiner_loss,
    shifted,
    target_offsets,
)
from relation_rcnn.modeling import BoxRefiner
from relation_rcnn.modeling.refiner import ImageFeatures
from relation_rcnn.upgrading.frozen_detector import FrozenDetector, View
from relation_rcnn.upgrading.optimizer import ScheduledAdamW

STEPS, BATCH, DIM = 500, 4, 64
Example = tuple[Correction, Tensor, Tensor, Tensor]  # then the boxes, the corner and the objects


class Relations(nn.Module):
    """The paper's module on the refiner's features, and attention to signed offsets by overlap."""

    def __init__(self, feature_dim: int, related: bool) -> None:
        super().__init__()
        self.related = related
        self.reduce = nn.Sequential(nn.LayerNorm(feature_dim), nn.Linear(feature_dim, DIM))
        self.module = RelationModule(DIM, 4, 16, normalize=True, tiled=False)
        assert self.module.geometry is not None
        init_local(self.module.geometry)
        self.pairs = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, DIM + 1))
        self.predictor = nn.Linear(DIM, 4 * BINS + 1)
        nn.init.zeros_(self.predictor.weight)
        nn.init.zeros_(self.predictor.bias)

    def forward(self, alone: Correction, boxes: Tensor, corner: Tensor) -> Correction:
        moved, count = shifted(boxes, alone.offsets, corner), len(boxes)
        mask = ~torch.eye(count, dtype=torch.bool, device=boxes.device) & (not self.related)
        sides = (moved[:, 2:] - moved[:, :2]).clamp(min=1).repeat(1, 2)
        signed = (5 * (moved - moved[:, None]) / sides[:, None]).tanh()
        overlap, fit = pairwise_iou(moved, moved), alone.iou_logits.expand(count, -1)
        pairs = self.pairs(torch.cat([signed, overlap[..., None], fit[..., None]], dim=2))
        logits = (pairs[..., 0] + 5 * overlap).masked_fill(mask, -1e4)
        x = self.module(self.reduce(alone.features), moved, mask)
        x = x + (logits.softmax(dim=1)[..., None] * pairs[..., 1:]).sum(dim=1)
        added = self.predictor(x.relu())
        edges = alone.edge_logits + added[:, :-1].view(-1, 4, BINS)
        return Correction.of(edges, alone.iou_logits + added[:, -1], alone.features)


class RelatedRefiner(BoxRefiner):
    relations: Relations

    def correct(self, image: ImageFeatures, corner: Tensor, boxes: Tensor) -> Correction:
        alone = super().correct(image, corner, boxes)
        with full_precision(boxes):
            return self.relations(alone, boxes, corner)


def examples(refiner: BoxRefiner, detector: FrozenDetector, views: Sequence[View]) -> list[Example]:
    """What the fitted refiner gives for each view's boxes."""
    result = []
    for (_, predictions, target, _), image in detector.outputs(views, "Refining", refine=False):
        boxes, objects = least_covered(predictions, refiner.threshold).boxes, target.gt_boxes.tensor
        if len(objects) and (target_offsets(boxes, objects)[1] > MIN_IOU).any():
            with detector.backend.context():
                alone = refiner.correct(image, predictions.corner, boxes)
            result.append((alone, boxes, predictions.corner, objects))
    return result


def with_relations(refiner: BoxRefiner, data: list[Example], *, related: bool) -> RelatedRefiner:
    """A copy of the refiner with the added layers, fitted to `data`."""
    layers = Relations(data[0][0].features.shape[1], related).to(refiner.fitted.device)
    optimizer = ScheduledAdamW(
        list(layers.parameters()), STEPS, learning_rate=1e-3, max_grad_norm=2.0
    )
    for _ in range(STEPS):
        losses = []
        for alone, boxes, corner, objects in (data[i] for i in torch.randint(len(data), [BATCH])):
            wanted, overlap = target_offsets(boxes, objects)
            correction = Correction(*(x[overlap > MIN_IOU] for x in layers(alone, boxes, corner)))
            losses.append(refiner_loss(correction, wanted[overlap > MIN_IOU]))
        optimizer.step(torch.stack(losses).mean())
    result = copy.deepcopy(refiner)
    result.__class__, result.relations = RelatedRefiner, layers.eval()
    assert isinstance(result, RelatedRefiner)
    return result
