"""Merging the detections of overlapping windows.

The windows that hold a box vote on its place and its score. A vote weighs less if the box is small
in the window, or near one of its inner edges, where the object may go on. So a part of an object,
which other windows see as no object, loses its score. The post-processor then removes duplicates.

Shapes: N detections of all V windows; R of them in one region, and C around those.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ...layers.boxes import area, pairwise_iou
from ...layers.predictions import Predictions
from ...modeling import PostProcessor
from ...modeling.crowds import limits_of, under

# As shares of a window's side:
CUT = 0.005  # a box nearer than this to an inner edge is dropped
CLEAR, LARGE = 0.12, 0.5  # a full vote takes a box this far from the inner edges, and this large
# Two boxes are of one object, may be of one, or bear on each other's score:
SAME_IOU, DUPLICATE_IOU, NEAR_IOU = 0.7, 0.5, 0.2
AGREEMENT = 0.7  # the weight of all windows' mean score, against a detection's own
LOWEST_VOTED = 0.1  # boxes that score less are other guesses at an object, and stay where they are
LOWEST_JUDGED = 0.05  # a higher threshold is for the final scores alone
REGION = 256  # detections that are merged at once


class Views(NamedTuple):
    """Windows as tensors, in the image's pixels."""

    edges: Tensor  # (V, 4); far away where the window's edge is the image's own
    sides: Tensor  # (V,)

    @classmethod
    def of(cls, windows: Tensor, corner: Tensor) -> "Views":
        """From windows (V, 4) in an image whose width and height are `corner`."""
        low, high = windows[:, :2], windows[:, 2:]
        edges = low.masked_fill(low <= 0, -torch.inf), high.masked_fill(high >= corner, torch.inf)
        return cls(torch.cat(edges, dim=1), (high - low).amax(dim=1))

    def take(self, index: Tensor) -> "Views":
        return Views(self.edges[index], self.sides[index])

    def margin(self, boxes: Tensor) -> Tensor:
        """How far inside its window each box is, as a share of the side. Shapes broadcast."""
        gaps = (boxes - self.edges) * boxes.new_tensor([1, 1, -1, -1])
        return gaps.amin(dim=-1) / self.sides

    def weight(self, boxes: Tensor) -> Tensor:
        """The weight of each window's vote on its box, from 0 to 1. Shapes broadcast."""
        size = area(boxes).sqrt() / self.sides
        return (self.margin(boxes) / CLEAR).clamp(0, 1) * (size / LARGE).clamp(max=1) ** 3


def merge(
    pooled: Instances,
    evidence: Callable[[Tensor], dict[str, Tensor]],
    views: Views,
    postprocessor: PostProcessor,
    device: torch.device,
    scale: float,
) -> tuple[Instances, Tensor]:
    """The image's detections, best first, and for each the pooled one that saw its object best.

    Args:
        pooled: on the CPU, in the image's pixels, with each detection's window in `view`.
        evidence: gives, for indices into `pooled`, what a learned NMS reads of those detections:
            `features`, `proposals` and, after a refiner, `iou`.
        device: the post-processor's.
        scale: the factor by which a tile is resized. A learned NMS knows sizes in those pixels.
    """
    boxes, scores = pooled.pred_boxes.tensor.clone(), pooled.scores.clone()
    best = torch.arange(len(pooled))
    regions = list(_regions(boxes, best.clone()))
    for own, around in regions:
        boxes[own], scores[own], best[own] = _agreed(pooled, views, own, around)
    agreed = Instances(pooled.image_size, **pooled.get_fields())
    # Two regions must not each keep the other's box of an equal pair.
    agreed.pred_boxes, agreed.scores = Boxes(boxes), scores * (1 - 1e-6 * (pooled.view % 1000))
    rescored, final = torch.zeros_like(scores), torch.zeros_like(scores)
    for own, around in regions:
        region = agreed[around]
        region.get_fields().update(evidence(around))
        judged = _rescored(region.to(device), postprocessor, scale).cpu()
        rescored[own] = judged[torch.searchsorted(around, own)]
    for own, around in regions:
        # The scores were final already, so the box that is left of an object keeps its own.
        overlap = _overlap(agreed, own, around)
        beaten = ((overlap > DUPLICATE_IOU) & (rescored[around] > rescored[own, None])).any(dim=1)
        restored = ((overlap > SAME_IOU) * scores[around]).amax(dim=1)
        lowered = rescored[own].minimum(pooled.scores[own])
        final[own] = torch.where(beaten | (lowered == 0), lowered, restored.maximum(lowered))
    count = int((final > postprocessor.score_threshold).sum())
    kept = final.argsort(descending=True, stable=True)[:count]
    fields = {"pred_boxes": agreed.pred_boxes[kept], "pred_classes": pooled.pred_classes[kept]}
    return Instances(pooled.image_size, scores=final[kept], **fields), best[kept]


def _regions(boxes: Tensor, own: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Splits `own` into groups of near boxes. Each comes with all boxes that overlap it."""
    mine = boxes[own]
    if len(own) > REGION:
        widest = (mine.amax(dim=0) - mine.amin(dim=0)).argmax()
        for half in own[mine[:, widest].argsort()].chunk(2):
            yield from _regions(boxes, half)
    elif len(own):
        near = _touching(boxes, mine)
        overlaps = [
            (pairwise_iou(boxes[part], mine) > NEAR_IOU).any(dim=1) for part in near.split(1024)
        ]
        yield own, near[torch.cat(overlaps)]


def _touching(boxes: Tensor, group: Tensor) -> Tensor:
    """The indices of the boxes that reach into the rectangle around `group`."""
    low, high = group[:, :2].amin(dim=0), group[:, 2:].amax(dim=0)
    return ((boxes[:, 2:] > low) & (boxes[:, :2] < high)).all(dim=1).nonzero()[:, 0]


def _overlap(found: Instances, own: Tensor, around: Tensor) -> Tensor:
    """The IoU (R, C) of boxes of one class, and 0 for the others."""
    boxes, classes = found.pred_boxes.tensor, found.pred_classes
    return pairwise_iou(boxes[own], boxes[around]) * (classes[own, None] == classes[around])


def _agreed(
    pooled: Instances, views: Views, own: Tensor, around: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The boxes (R, 4) and scores (R,) that the windows agree on, and the best view of each."""
    boxes, others = pooled.pred_boxes.tensor[own], pooled.pred_boxes.tensor[around]
    scores, sources = pooled.scores[own], pooled.view[around]
    overlap = _overlap(pooled, own, around)
    support = (overlap > SAME_IOU) * pooled.scores[around]

    near = torch.cat([_touching(views.edges, boxes), sources]).unique()
    weights = views.take(near).weight(boxes[:, None])
    columns = torch.searchsorted(near, sources).expand_as(support)
    found = torch.zeros_like(weights).scatter_reduce(1, columns, support, "amax")
    mean = (weights * found).sum(dim=1) / weights.sum(dim=1).clamp(min=1e-30)

    votes = overlap * support * views.take(sources).weight(others).clamp(min=1e-20)
    voted = (scores > LOWEST_VOTED)[:, None]
    shift = (votes[..., None] * (others - boxes[:, None])).sum(dim=1) / votes.sum(1, keepdim=True)
    return (
        torch.where(voted, boxes + shift, boxes),
        mean**AGREEMENT * scores ** (1 - AGREEMENT),
        torch.where(voted[:, 0], around[votes.argmax(dim=1)], own),
    )


def _rescored(found: Instances, postprocessor: PostProcessor, scale: float) -> Tensor:
    """The post-processor's score for each detection, or 0 for one that it drops."""
    fields, boxes = found.get_fields(), found.pred_boxes.tensor
    predictions = Predictions(
        scale * boxes[:, None],
        found.scores[:, None] * F.one_hot(found.pred_classes),
        fields.get("features", boxes[:, :0]).float(),
        scale * fields.get("proposals", boxes),
        scale * boxes.new_tensor(found.image_size[::-1]),
        fields.get("iou"),
    )
    limits = limits_of(postprocessor)
    names = [name for name in ("detections_per_image", "candidates_per_class") if limits.get(name)]
    lowest = {"score_threshold": min(postprocessor.score_threshold, LOWEST_JUDGED)}
    with under(dict.fromkeys(names, len(found)) | lowest, postprocessor):
        kept = postprocessor(predictions)
    # A learned NMS also lists rows under classes that are not theirs, with no score.
    return torch.zeros_like(found.scores).scatter_reduce(0, kept.rows, kept.scores.float(), "amax")
