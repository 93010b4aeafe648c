"""Training a learned NMS on a frozen detector's scenes."""

import numpy as np
import torch
from torch import nn

from ..modeling import LearnedNMS
from .console import progress
from .scenes import Scene

SCENES_A_STEP = 4


def fit(
    postprocessor: LearnedNMS,
    parameters: list[nn.Parameter],
    scenes: list[Scene],
    *,
    steps: int,
    learning_rate: float = 5e-3,
    weight_decay: float = 0.05,
    seed: int = 0,
) -> None:
    """Train these of its `parameters`, in place."""
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    postprocessor.train().requires_grad_(False)
    groups = [
        {"params": [p.requires_grad_() for p in parameters if p.dim() > 1]},
        {"params": [p.requires_grad_() for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, learning_rate, weight_decay=weight_decay, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
    )
    for _ in progress(range(steps), desc="Fitting", unit="step", leave=False):
        batch = [scenes[index] for index in rng.integers(len(scenes), size=SCENES_A_STEP)]
        losses = postprocessor.losses([s.predictions for s in batch], [s.target for s in batch])
        optimizer.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
    postprocessor.eval()


def without_appearance(postprocessor: LearnedNMS) -> list[nn.Parameter]:
    """The parameters worth fitting on a frozen detector, whose features only invite overfitting."""
    network = postprocessor.network
    held = set(network.local_parameters()) - set(getattr(network, "local_cues", nn.Identity()).parameters())
    return [parameter for parameter in postprocessor.parameters() if parameter not in held]
