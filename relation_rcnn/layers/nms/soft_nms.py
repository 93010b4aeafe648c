"""Soft-NMS (Bodla et al., ICCV 2017), with all classes advancing together."""

import torch
from torch import Tensor

from ..boxes import iou


def soft_nms(
    boxes: Tensor,
    scores: Tensor,
    *,
    linear: bool,
    sigma: float,
    iou_threshold: float,
    score_threshold: float,
    limit: int,
) -> Tensor:
    """The decayed scores (K, M) of M candidates (K, M, 4) in each of K classes.

    Each step keeps every class's best remaining box and decays the boxes that it overlaps.
    A box that cannot be among the `limit` best, or above `score_threshold`, may be left at 0.
    """
    remaining, final = scores.clone(), torch.zeros_like(scores)
    rows = torch.arange(len(scores), device=scores.device)
    for step in range(min(limit, scores.shape[1])):
        best, column = remaining.max(dim=1)
        if step % 8 == 0:  # this test makes a GPU wait
            ceiling = best.max()
            if ceiling <= score_threshold or (final > ceiling).sum() >= limit:
                break
        final[rows, column] += best
        remaining[rows, column] = 0
        overlap = iou(boxes[rows, column, None], boxes)
        if linear:
            remaining *= 1 - overlap * (overlap > iou_threshold)
        else:
            remaining *= (overlap.square() / -sigma).exp()
    return final
