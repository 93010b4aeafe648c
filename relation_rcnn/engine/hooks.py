"""What happens between training steps."""

import logging
import math
from typing import Any

from detectron2.engine import HookBase, hooks
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm

from .console import progress
from .evaluator import box_ap

logger = logging.getLogger(__name__)


class Validation(HookBase):
    """Validates now and then and at the end, keeps model_best.pth, and stops a stalled run."""

    def __init__(self, period: int, patience: int) -> None:
        self.period = period
        self.patience = patience
        self.best = -1.0
        self.since_best = 0

    def after_step(self) -> None:
        trainer = self.trainer
        done = trainer.iter + 1
        if done != trainer.max_iter and not (self.period > 0 and done % self.period == 0):
            return
        results = trainer.validate()
        ap = comm.all_gather(box_ap(results))[0]
        scalars = flatten_results_dict(results)
        finite = {name: value for name, value in scalars.items() if math.isfinite(value)}
        trainer.storage.put_scalars(**finite, smoothing_hint=False)
        if ap > self.best:
            self.best, self.since_best = ap, 0
            trainer.save("model_best", resumable=False)
        else:
            self.since_best += self.best > 0  # a model that finds nothing yet has not stalled
        if done == trainer.max_iter:
            return
        trainer.save("model_last")  # a resumed run must know the best AP so far
        if 0 < self.patience <= self.since_best:
            logger.info("Stopping early: no gain in the last %d validations.", self.since_best)
            trainer.finished = True

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "since_best": self.since_best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.since_best = state["best"], state["since_best"]


class LRScheduler(hooks.LRScheduler):
    """Logs the rate that SOLVER.BASE_LR sets, not that of the backbone's larger group."""

    def before_train(self) -> None:
        super().before_train()
        base = self.trainer.cfg.SOLVER.BASE_LR
        rates = self.scheduler.base_lrs
        self._best_param_group_id = min(range(len(rates)), key=lambda i: abs(rates[i] - base))


class ProgressBar(HookBase):
    def before_train(self) -> None:
        trainer = self.trainer
        self.bar = progress(initial=trainer.start_iter, total=trainer.max_iter, unit="step")

    def after_step(self) -> None:
        loss = self.trainer.storage.history("total_loss").median(20)
        self.bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        self.bar.update()

    def after_train(self) -> None:
        self.bar.close()
