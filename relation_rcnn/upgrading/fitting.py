"""Training a learned NMS on a frozen detector's cached predictions."""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn

from ..modeling import LearnedNMS
from ..outputs.console import progress
from ..seeding import seeded
from .cache import CachedPredictions

MAX_VIEWS, MAX_STEPS = 1000, 1500


def fit(
    postprocessor: LearnedNMS,
    parameters: list[nn.Parameter],
    cache: list[CachedPredictions],
    *,
    steps: int,
    learning_rate: float = 5e-3,
    weight_decay: float = 0.05,
    batch_size: int = 4,
    seed: int = 0,
) -> None:
    """Train these of its `parameters`, in place."""
    rng = np.random.default_rng(seed)
    postprocessor.train().requires_grad_(False)
    groups: list[dict[str, Any]] = [
        {"params": [p.requires_grad_() for p in parameters if p.dim() > 1]},
        {"params": [p.requires_grad_() for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, learning_rate, weight_decay=weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
    )
    for _ in progress(range(steps), desc="Fitting", unit="step", leave=False):
        batch = [cache[index] for index in rng.integers(len(cache), size=batch_size)]
        losses = postprocessor.losses([s.predictions for s in batch], [s.target for s in batch])
        optimizer.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        nn.utils.clip_grad_norm_(parameters, 5 * postprocessor.loss_weight)
        optimizer.step()
        schedule.step()
    postprocessor.eval()


def views_of(records: list[dict[str, Any]], rng: np.random.Generator) -> list[dict[str, Any]]:
    """The records to run the detector on: each up to three times, in random order."""
    repeated = [records[i] for _ in range(3) for i in rng.permutation(len(records))]
    return repeated[:MAX_VIEWS]


def fit_to_detector(
    start: LearnedNMS, cache: list[CachedPredictions], *, steps: int | None = None, seed: int = 0
) -> LearnedNMS:
    """A fitted copy of `start`. Appearance is left out where the network has overlap cues."""
    fitted = copy.deepcopy(start)
    network = fitted.network
    held = network.appearance if network.local_parameters() else None
    frozen = set(held.parameters()) if held else set()
    parameters = [parameter for parameter in fitted.parameters() if parameter not in frozen]
    with seeded(seed):
        fit(fitted, parameters, cache, steps=steps or min(MAX_STEPS, 4 * len(cache)), seed=seed)
    return fitted
