"""What happens between training steps."""

import copy
import logging
import math
import warnings
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import HookBase, hooks
from detectron2.evaluation import DatasetEvaluator
from detectron2.evaluation.testing import flatten_results_dict
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import nn

from ..data.named_splits import Split
from ..evaluation.evaluator import Results, box_ap, score_detector, summary
from ..inference.detector import Detector
from ..outputs.console import progress

logger = logging.getLogger(__name__)


class Validation(HookBase):
    """Scores the model every TEST.EVAL_PERIOD steps and at the end. The trainer acts on the result.

    Attributes:
        evaluators: each validation split with its evaluator.
        step: the step after which it last validated.
        results: what the first evaluator gave then.
        improved: whether that box AP was the best so far. While there is no box AP above 0,
            the latest weights count as the best.
    """

    def __init__(
        self,
        cfg: CfgNode,
        model: nn.Module,
        class_names: list[str],
        evaluators: list[tuple[Split, DatasetEvaluator]],
    ) -> None:
        self.cfg, self.model, self.class_names = cfg, model, class_names
        self.evaluators = evaluators
        self.step: int | None = None
        self.results: Results = {}
        self.improved = False
        self.best = self.latest = -1.0
        self.since_best = 0

    @property
    def stalled(self) -> bool:
        """Whether SOLVER.PATIENCE validations have passed with no gain."""
        return 0 < self.cfg.SOLVER.PATIENCE <= self.since_best

    def after_step(self) -> None:
        storage, period = get_event_storage(), self.cfg.TEST.EVAL_PERIOD
        done = storage.iter + 1
        due = done == self.cfg.SOLVER.MAX_ITER or (period > 0 and done % period == 0)
        if not (due and self.evaluators):
            return
        self.results = self.score(f"Step {done}")
        scalars = flatten_results_dict(self.results)
        finite = {name: value for name, value in scalars.items() if math.isfinite(value)}
        storage.put_scalars(**finite, smoothing_hint=False)
        if self.step is None and "bbox/AP" not in finite:
            logger.info("Validation gives no box AP, so model_best.pth has the latest weights.")
        ap = self.latest = comm.all_gather(box_ap(self.results))[0]
        self.step, self.improved = storage.iter, ap > self.best or self.best <= 0
        if self.improved:
            self.best, self.since_best = ap, 0
        else:
            self.since_best += 1

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "since_best": self.since_best, "latest": self.latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.since_best = state["best"], state["since_best"]
        self.latest = state.get("latest", self.best)

    def score(self, title: str) -> Results:
        """Score the model as it is now, log that under `title`, and return the first results."""
        model, tile = copy.deepcopy(self.model), self.cfg.INPUT.TILE.ENABLED
        detector = Detector.from_model(self.cfg, model, self.class_names, tile=tile)
        results = []
        for split, evaluator in self.evaluators:
            results.append(score_detector(evaluator, detector, split))
            logger.info("%s, %s: %s", title, split.label, summary(results[-1]))
        return results[0]


class LRScheduler(hooks.LRScheduler):
    """Logs the rate that SOLVER.BASE_LR sets, not that of the backbone's larger group."""

    def __init__(self, base_rate: float) -> None:
        super().__init__()
        self._base_rate = base_rate

    def before_train(self) -> None:
        super().before_train()
        gaps = [abs(rate - self._base_rate) for rate in self.scheduler.base_lrs]
        self._best_param_group_id = gaps.index(min(gaps))

    def after_step(self) -> None:
        if self.trainer.iter > self.trainer.start_iter:
            super().after_step()
            return
        with warnings.catch_warnings():  # in float16, the first steps are usually skipped
            warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler.step")
            super().after_step()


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
