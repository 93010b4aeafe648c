"""Detectron2's trainer, made safe to interrupt and able to run fast on a CPU."""

import copy
import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import build_detection_train_loader
from detectron2.engine import DefaultTrainer, TrainerBase, hooks
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from fvcore.nn.precise_bn import get_bn_modules
from torch import nn

from ..data.mapper import TrainingMapper
from ..errors import InputError, Interrupted
from .checkpoints import Checkpoint, write_checkpoint
from .datasets import Split
from .detector import Detector
from .evaluator import Evaluator, Results, summary
from .files import atomic_write
from .hooks import LRScheduler, ProgressBar, Validation
from .launch import data_parallel
from .runs import LAST_CHECKPOINT
from .solver import build_optimizer
from .speed import accelerate, choose_precision
from .step import MixedPrecisionStep

logger = logging.getLogger(__name__)


class Trainer(DefaultTrainer):
    """Trains `model`, whose weights are already loaded, on splits that share its classes."""

    def __init__(
        self, cfg: CfgNode, model: nn.Module, train: list[Split], validation: list[Split]
    ) -> None:
        TrainerBase.__init__(self)  # DefaultTrainer's own constructor needs CUDA for AMP and DDP
        self.cfg = cfg
        self.output = Path(cfg.OUTPUT_DIR)
        self.class_names = train[0].classes
        self.network = accelerate(model)
        self.evaluators = [Evaluator(cfg, s, self.class_names, self.output) for s in validation]
        self.start_iter, self.max_iter = 0, cfg.SOLVER.MAX_ITER
        self.finished = False
        self._signal = 0

        self._data_cfg = cfg.clone()
        self._data_cfg.DATASETS.TRAIN = tuple(split.register() for split in train)
        optimizer = build_optimizer(cfg, model)
        self._trainer = MixedPrecisionStep(
            data_parallel(model, broadcast_buffers=False),
            self.build_train_loader(self._data_cfg),
            optimizer,
            precision=choose_precision(cfg),
            max_grad_norm=cfg.SOLVER.MAX_GRAD_NORM,
        )
        self.scheduler = self.build_lr_scheduler(cfg, optimizer)
        self.register_hooks(self.build_hooks())

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Any:
        return build_detection_train_loader(cfg, mapper=TrainingMapper(cfg, is_train=True))

    def build_hooks(self) -> list[Any]:
        test, steps = self.cfg.TEST, [hooks.IterationTimer(), LRScheduler(), ProgressBar()]
        if test.PRECISE_BN.ENABLED and get_bn_modules(self.model):
            loader = self.build_train_loader(self._data_cfg)
            steps.append(
                hooks.PreciseBN(test.EVAL_PERIOD, self.model, loader, test.PRECISE_BN.NUM_ITER)
            )
        if self.evaluators:
            steps.append(Validation(test.EVAL_PERIOD, self.cfg.SOLVER.PATIENCE))
        if comm.is_main_process():
            steps.append(hooks.PeriodicWriter(self.build_writers(), period=20))
        return steps

    def train(self) -> None:
        """Train to the end. On Ctrl-C or SIGTERM, save and raise `Interrupted`."""
        period = self.cfg.SOLVER.CHECKPOINT_PERIOD
        with self._noting_signals(), EventStorage(self.start_iter) as self.storage:
            self.before_train()
            try:
                for self.iter in range(self.start_iter, self.max_iter):  # noqa: B020
                    self._guarded_step()
                    if self.finished or self.iter + 1 == self.max_iter:
                        self.save("model_final")
                        break
                    if number := max(comm.all_gather(self._signal)):
                        self._stop(number)
                    if period > 0 and (self.iter + 1) % period == 0:
                        self.save(f"model_{self.iter:07d}")
            finally:
                self.iter += 1  # as Detectron2's hooks expect
                self.after_train()

    def validate(self) -> Results:
        """Score the model on every validation split, and return the first one's results."""
        detector = Detector.from_model(self.cfg, copy.deepcopy(self.network), self.class_names)
        for evaluator in self.evaluators:
            results = summary(evaluator.score_detector(detector))
            logger.info("Step %d, %s: %s", self.iter + 1, evaluator.split.label, results)
        return self.evaluators[0].results

    def save(self, name: str, *, resumable: bool = True) -> None:
        if not comm.is_main_process():
            return
        path = self.output / f"{name}.pth"
        state = {"trainer": self.state_dict()} if resumable else {}
        weights = self.network.state_dict()
        write_checkpoint(path, weights, self.cfg, self.class_names, iteration=self.iter, **state)
        if resumable:
            with atomic_write(self.output / LAST_CHECKPOINT) as file:
                file.write(path.name.encode())

    def resume(self, checkpoint: Checkpoint) -> None:
        """Go on from the step, optimizer state and schedule in `checkpoint`."""
        wanted = [(g["initial_lr"], g["weight_decay"]) for g in self.optimizer.param_groups]
        try:
            self.load_state_dict(checkpoint.extra["trainer"])
        except (KeyError, ValueError) as error:
            raise InputError(
                f"{checkpoint.path} has no optimizer state for this config ({error}). "
                "To start a new run from its weights, pass it as --weights."
            ) from None
        self.start_iter = self.iter + 1
        # The loaded state holds the old rates, which overrides may have changed.
        self.scheduler.base_lrs = [rate for rate, _ in wanted]
        groups = self.optimizer.param_groups
        for group, now, (rate, decay) in zip(groups, self.scheduler.get_lr(), wanted):
            group.update(lr=now, initial_lr=rate, weight_decay=decay)

    def state_dict(self) -> dict[str, Any]:
        return TrainerBase.state_dict(self) | {"_trainer": self._trainer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        TrainerBase.load_state_dict(self, state)
        self._trainer.load_state_dict(state["_trainer"])

    def _guarded_step(self) -> None:
        self.before_step()
        try:
            self.run_step()
        except FloatingPointError as error:
            raise InputError(self._diverged(error)) from None
        except Exception:
            if not self._signal:
                raise
            self.iter -= 1  # the signal also ended the loader's workers, so this step never ran
            self._stop(self._signal)
        try:
            self.after_step()
        except BrokenPipeError:  # the signal may also have ended the reader of the progress bar
            if not self._signal:
                raise

    def _stop(self, number: int) -> None:
        name = f"model_{max(self.iter, 0):07d}"
        self.save(name)
        message = f"Interrupted. Saved {self.output / name}.pth; add --resume to go on."
        raise Interrupted(message, number)

    def _diverged(self, error: FloatingPointError) -> str:
        rate = self.cfg.SOLVER.BASE_LR
        cause = f"the learning rate is too high: try SOLVER.BASE_LR {rate / 5:.2g}"
        if self.iter == 0:
            cause = f"the starting weights ({self.cfg.MODEL.WEIGHTS or 'random'}) are unusable"
        elif self._trainer.precision == torch.float16:
            cause += ", or float16 overflowed: try MODEL.PRECISION bfloat16"
        return f"Training diverged at step {self.iter + 1} ({error}). Most likely {cause}."

    @contextmanager
    def _noting_signals(self) -> Iterator[None]:
        def note(number: int, frame: Any) -> None:
            self._signal = number
            if comm.is_main_process() and not torch.utils.data.get_worker_info():
                with suppress(OSError):  # not `print`, which the signal may have interrupted
                    os.write(
                        2, b"\nStopping once this step, and any validation after it, is done.\n"
                    )
            if hasattr(signal, "SIGCHLD"):  # PyTorch would raise, mid-save, as its workers die
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)

        previous = {n: signal.signal(n, note) for n in (signal.SIGINT, signal.SIGTERM)}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
