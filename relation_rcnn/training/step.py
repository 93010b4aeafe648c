"""One training step, in mixed precision on whatever device has it."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import nn

from ..modeling.crowds import crowd_limit, room_for
from ..speed import autocast

MIN_LOSS_SCALE = 2.0**-10  # a gradient that overflows even at this scale has diverged


class MixedPrecisionStep:
    """Does the work of `SimpleTrainer` and of the CUDA-only `AMPTrainer`.

    A crowded image gets the proposals that its objects need, for up to `most_detections`.
    """

    def __init__(
        self,
        model: nn.Module,
        data_loader: Iterable[Any],
        optimizer: torch.optim.Optimizer,
        *,
        precision: torch.dtype,
        max_grad_norm: float,
        most_detections: int = 0,
    ) -> None:
        self.model = model.train()
        self.data_loader = data_loader
        self.optimizer = optimizer
        self.precision = precision
        self.max_grad_norm = max_grad_norm or math.inf
        self.most_detections = most_detections
        self.device = next(model.parameters()).device
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=precision == torch.float16)
        self._batches: Any = None  # started late, so that workers inherit the signal handlers
        self._batch: Any = None

    def fetch(self) -> None:
        """Load the next step's batch, unless it is loaded."""
        if self._batches is None:
            self._batches = iter(self.data_loader)
        if self._batch is None:
            self._batch = next(self._batches)

    def run_step(self) -> None:
        """Raises FloatingPointError, with the weights unchanged, if the step is not finite.

        In float16, a gradient that overflows only skips the step and lowers the loss's scale.
        """
        self.fetch()
        batch, self._batch = self._batch, None
        with autocast(self.device, self.precision), room_for(self.model, self._limit(batch)):
            losses = self.model(batch)
        values = torch.stack([loss.float() for loss in losses.values()])
        self.optimizer.zero_grad()
        self.scaler.scale(values.sum()).backward()
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), self.max_grad_norm, foreach=True)

        values = values.detach()
        if comm.get_world_size() > 1:
            dist.all_reduce(values)
        *means, length = torch.cat([values / comm.get_world_size(), norm[None]]).tolist()
        metrics = dict(zip(losses, means))
        broken = [name for name, value in metrics.items() if not math.isfinite(value)]
        if broken or not (math.isfinite(length) or self._can_skip()):
            raise FloatingPointError(f"{', '.join(broken) or 'the gradient'} is not finite")
        get_event_storage().put_scalars(total_loss=sum(metrics.values()), **metrics)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def _can_skip(self) -> bool:
        return self.scaler.is_enabled() and self.scaler.get_scale() > MIN_LOSS_SCALE

    def _limit(self, batch: Any) -> int:
        if not self.most_detections:
            return 0
        objects = max(len(example.get("instances", ())) for example in batch)
        return min(crowd_limit(objects), self.most_detections)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        for parameter, moments in self.optimizer.state.items():
            for name, value in moments.items():  # fused kernels assume the parameter's layout
                if isinstance(value, torch.Tensor) and value.dim() == 4:
                    moments[name] = torch.empty_like(parameter).copy_(value)
        if state.get("scaler"):
            self.scaler.load_state_dict(state["scaler"])
