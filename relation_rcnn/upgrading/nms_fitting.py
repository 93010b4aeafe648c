"""Fitting a learned NMS to a frozen detector's cached predictions."""

import copy
from typing import Any

import torch
from torch import nn

from ..layers import OverlapNetwork
from ..modeling import LearnedNMS
from ..outputs.console import progress
from .frozen_detector import CachedPredictions
from .optimizer import ScheduledAdamW


def with_rivals(start: LearnedNMS, cache: list[CachedPredictions]) -> LearnedNMS:
    """A copy of `start` in which one object's classes are rivals, if the labels allow that."""
    copied = copy.deepcopy(start)
    if isinstance(copied.network, OverlapNetwork):
        labels = [(image.target.gt_boxes.tensor, image.target.gt_classes) for image in cache]
        copied.network.rivals.begin_fitting(labels)
    return copied


def fit_learned_nms(start: LearnedNMS, cache: list[CachedPredictions], steps: int) -> LearnedNMS:
    """A fitted copy of `start`. The default network's appearance layer is left as it is."""
    fitted = with_rivals(start, cache)
    network, frozen = fitted.network, set()
    if isinstance(network, OverlapNetwork) and network.appearance:
        frozen = set(network.appearance.parameters())
    fit_parameters(fitted, [p for p in fitted.parameters() if p not in frozen], cache, steps)
    return fitted


def fit_parameters(
    postprocessor: LearnedNMS,
    parameters: list[nn.Parameter],
    cache: list[CachedPredictions],
    steps: int,
    *,
    learning_rate: float = 5e-3,
    batch_size: int = 4,
    **options: Any,
) -> None:
    """Train these of its `parameters`, in place. `options` are for `ScheduledAdamW`."""
    postprocessor.train().requires_grad_(False)
    limit, device = 5 * postprocessor.loss_weight, parameters[0].device
    optimizer = ScheduledAdamW(
        parameters, steps, learning_rate=learning_rate, max_grad_norm=limit, **options
    )
    for _ in progress(range(steps), desc="Fitting the learned NMS", unit="step", leave=False):
        batch = [cache[index] for index in torch.randint(len(cache), [batch_size]).tolist()]
        losses = postprocessor.losses(
            [image.predictions.to(device) for image in batch],
            [image.target.to(device) for image in batch],
        )
        optimizer.step(torch.stack(list(losses.values())).sum())
    postprocessor.eval()
