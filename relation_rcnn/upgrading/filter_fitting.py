"""Estimating how high the proposal filter's threshold may be, from what a detector found."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ..inference.proposal_count import LOWEST_CHANCE
from ..layers.boxes import iou
from ..layers.predictions import Detections, Predictions
from ..layers.proposal_filter import ProposalFilter
from .frozen_detector import CachedPredictions

LOST_SHARE = 0.01  # of the detections' worth, at most
UNSEEN = 0.25  # the worth of a detection that other images may hold under any threshold
MAX_THRESHOLD = 0.5  # a proposal that is likelier an object than not always stays
SAME_IOU, SAME_SCORE = 0.7, 0.5  # another proposal gives the same detection from these on


def highest_threshold(images: Iterable[tuple[Predictions, Detections]]) -> float:
    """The highest objectness under which only LOST_SHARE of these detections' worth lies.

    A detection adds to AP if it is right, and then by about the precision at its rank. Its score
    estimates both, so it is worth the square of that. With few detections, the result is 0.
    """
    pairs = []
    for predictions, found in images:
        found = found.take(found.scores >= LOWEST_CHANCE)
        if len(found.scores):
            best = _best_objectness(predictions.to(found.rows.device), found)
            pairs.append(torch.stack([best, found.scores.square()]))
    if not pairs:
        return 0.0
    table = torch.cat(pairs, dim=1)
    objectness, worth = table[:, table[0].argsort()]
    dropped = objectness[worth.cumsum(0) + UNSEEN <= LOST_SHARE * worth.sum()]
    return min(float(dropped[-1]), MAX_THRESHOLD) if len(dropped) else 0.0


def filtered(cache: Iterable[CachedPredictions], threshold: float) -> Iterator[CachedPredictions]:
    """Predictions that were cached with no filter, less the rows that this threshold would drop.

    It estimates what the detector would give: the dropped rows were keys in the relation modules,
    and had a part in which boxes were refined.
    """
    module = ProposalFilter()
    module.threshold.fill_(threshold)
    for image in cache:
        logits, rows = image.objectness, image.predictions
        if logits is not None and rows.objectness is not None and len(logits):
            rows = rows.take(rows.objectness >= logits[module(logits)].min())
        yield image._replace(predictions=rows)


def _best_objectness(predictions: Predictions, found: Detections) -> Tensor:
    """For each detection (M,), the highest objectness among the proposals that would give it."""
    assert predictions.objectness is not None
    rows = torch.arange(len(predictions.scores), device=found.rows.device)
    others = predictions.at(*torch.broadcast_tensors(rows, found.classes[:, None]))
    own = predictions.at(found.rows, found.classes)
    same = iou(others.boxes, own.boxes[:, None]) >= SAME_IOU
    same &= others.scores >= SAME_SCORE * own.scores[:, None]
    return (predictions.objectness.float().sigmoid() * same).amax(dim=1)
