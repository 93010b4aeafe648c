"""The optimizer that fits a part to a frozen detector."""

from typing import Any

import torch
from torch import Tensor, nn


class ScheduledAdamW:
    """AdamW for a known number of `steps`, with a short warm-up and a linear decay to zero."""

    def __init__(
        self,
        parameters: list[nn.Parameter],
        steps: int,
        *,
        learning_rate: float,
        max_grad_norm: float,
        weight_decay: float = 0.05,
    ) -> None:
        self._parameters = [parameter.requires_grad_() for parameter in parameters]
        self._max_grad_norm = max_grad_norm
        groups: list[dict[str, Any]] = [
            {"params": [p for p in parameters if p.dim() > 1], "weight_decay": weight_decay},
            {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, learning_rate, foreach=True)
        self._schedule = torch.optim.lr_scheduler.LambdaLR(
            self._optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
        )

    def step(self, loss: Tensor) -> None:
        loss.backward()
        nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm, foreach=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._schedule.step()
