"""Choosing which of an image's N x K scored boxes a post-processor looks at.

Candidates come as G groups of M, best first. Nothing is compared across groups.
"""

import torch

from .boxes import pairwise_iou
from .predictions import Detections, Predictions

BLOCK = 8  # convolutions are prepared for each batch size, so few sizes are used
TILE = 1024  # rows compared at once


def best_of_each_class(predictions: Predictions, count: int, threshold: float) -> Detections:
    """A group of the `count` best for each class whose best score is above `threshold`."""
    classes = (predictions.scores > threshold).any(dim=0).nonzero()[:, 0]
    scores = predictions.scores[:, classes].T
    rows = scores.topk(min(count, scores.shape[1]), dim=1).indices
    return predictions.at(rows, classes[:, None].expand_as(rows))


def best_of_image(predictions: Predictions, count: int, threshold: float) -> Detections:
    """One group of the `count` best above `threshold`, whatever their classes.

    One entry is kept even if it scores less, with a score of 0, because exported graphs
    cannot reshape empty tensors.
    """
    scores = predictions.scores.flatten()
    above = (scores > threshold).nonzero()[:, 0]
    above = above[scores[above].argsort(descending=True)[:count]]
    spare = torch.arange(1, device=scores.device)[: scores.shape[0]]
    index = torch.cat([above, spare])[None]
    num_classes = predictions.scores.shape[1]
    found = predictions.at(index // num_classes, index % num_classes)
    real = torch.cat([torch.ones_like(above), spare])
    return found._replace(scores=found.scores * real)


def least_covered(predictions: Predictions, threshold: float) -> Detections:
    """The rows worth refining, each with its best class. There is at least one.

    A row counts if its score, lowered by its overlap with a better row, is above `threshold`.
    The next best fill up a multiple of BLOCK.
    """
    scores, classes = predictions.scores.max(dim=1)
    rows = scores.argsort(descending=True)[: in_blocks(scores > threshold, BLOCK)]
    found = predictions.at(rows, classes[rows])
    position = torch.arange(rows.shape[0], device=rows.device)
    tiles = [slice(None)]  # a traced loop would fix the number of rows
    if not torch.jit.is_tracing():
        tiles = [slice(start, start + TILE) for start in range(0, len(rows), TILE)]
    covered = []
    for tile in tiles:
        seen = slice(tile.stop)
        above = position[tile, None] > position[seen]
        above = above & (found.classes[tile, None] == found.classes[seen])
        covered.append((pairwise_iou(found.boxes[tile], found.boxes[seen]) * above).amax(dim=1))
    lowered = found.scores * (-5 * torch.cat(covered).square()).exp()
    return found.take(lowered.argsort(descending=True)[: in_blocks(lowered > threshold, BLOCK)])


def in_blocks(chosen: torch.Tensor, block: int) -> torch.Tensor:
    """How many are True, rounded up to a multiple of `block` that is above 0."""
    return (chosen.sum().clamp(min=1) + block - 1) // block * block
