"""Which candidates are correct detections, as the COCO evaluator would judge them."""

import torch
from torch import Tensor

from ..boxes import pairwise_iou
from ..predictions import Detections


@torch.no_grad()
def duplicate_targets(
    candidates: Detections, gt_boxes: Tensor, gt_classes: Tensor, thresholds: Tensor
) -> Tensor:
    """(M, T): 1 for each object's best-scored candidate among those above each IoU threshold.

    A candidate belongs to the object of its class that it overlaps most.
    """
    boxes, scores, classes, _ = candidates
    if not len(gt_boxes) or not len(boxes):
        return scores.new_zeros(len(boxes), len(thresholds))
    overlap, owner = (pairwise_iou(boxes, gt_boxes) * (classes[:, None] == gt_classes)).max(dim=1)
    rank = scores.argsort(descending=True, stable=True).argsort()[:, None]
    fits = (overlap[:, None] > thresholds) & (scores[:, None] > 0)
    rank = torch.where(fits, rank, len(boxes))
    best = rank.new_full((len(gt_boxes), len(thresholds)), len(boxes))
    best.scatter_reduce_(0, owner[:, None].expand_as(rank), rank, "amin")
    return (fits & (rank == best[owner])).to(scores.dtype)
