"""Choosing which of an image's N x K scored boxes a post-processor looks at.

Candidates come as G groups of M, best first. Nothing is compared across groups.
"""

import torch

from .predictions import Detections, Predictions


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
