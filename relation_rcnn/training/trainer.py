"""The trainer: `DefaultTrainer`'s methods, safe to interrupt and fast on a CPU too."""

import copy
import logging
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import build_detection_train_loader
from detectron2.engine import HookBase, TrainerBase, default_writers, hooks
from detectron2.evaluation import DatasetEvaluator
from detectron2.modeling import build_model
from detectron2.utils import comm
from detectron2.utils.events import EventStorage, EventWriter
from fvcore.nn.precise_bn import get_bn_modules
from torch import nn

from ..checkpoints.format import Checkpoint, read_checkpoint, write_checkpoint
from ..checkpoints.weights import load_for_inference, load_for_training
from ..errors import InputError, Interrupted
from ..evaluation.evaluator import Evaluator, box_ap
from ..modeling.guard import check_built
from ..outputs.run_folder import earlier_run, point_to_last
from ..speed import accelerate, choose_precision
from .hooks import LRScheduler, ProgressBar, Validation
from .last_phase import fit_last_phase, has_last_phase
from .launch import data_parallel, highest, with_forked_workers
from .mapper import TrainingMapper
from .signals import DeferredSignals
from .solver import build_lr_scheduler, build_optimizer, freeze_detector
from .step import MixedPrecisionStep
from .training_data import TrainingData

logger = logging.getLogger(__name__)

CLEAR_LEAD = 1.0  # box AP; a smaller lead of an earlier step over the last is noise


class Trainer(TrainerBase):
    """Trains the model that a config describes. Override any `build_*` method to change a part.

    It is used as `DefaultTrainer` is: `Trainer(cfg)`, `resume_or_load()`, `train()`. It is not a
    subclass, since that class needs CUDA for mixed precision and for several processes.

    Args:
        cfg: a config with the keys of `add_relation_config`.
        data: the splits, if they are open already. Default: those that `cfg.DATASETS` names.

    Attributes:
        model: the model, under DDP if there are several processes.
        network: the model itself.
        class_names: the training data's classes.
        photos: all that the weights are trained on, which each checkpoint records.
        validation: the hook that validates. It has the evaluators and their latest results.
    """

    def __init__(self, cfg: CfgNode, data: TrainingData | None = None) -> None:
        super().__init__()
        self.cfg, self.output = cfg, Path(cfg.OUTPUT_DIR)
        self.data = data or TrainingData.open(cfg)
        self.class_names, self.photos = self.data.class_names, self.data.photos
        if len(self.class_names) != cfg.MODEL.ROI_HEADS.NUM_CLASSES:
            raise InputError(
                f"MODEL.ROI_HEADS.NUM_CLASSES is {cfg.MODEL.ROI_HEADS.NUM_CLASSES}, "
                f"but the training data has {len(self.class_names)} classes."
            )
        self.start_iter, self.max_iter = 0, cfg.SOLVER.MAX_ITER
        self._awaits_last_phase = False
        self.output.mkdir(parents=True, exist_ok=True)

        # Detectron2's loader and mapper find their data by name, and the stored config keeps paths.
        self._loader_cfg = cfg.clone()
        self._loader_cfg.defrost()
        self._loader_cfg.DATASETS.TRAIN = tuple(split.register() for split in self.data.train)
        self.network = accelerate(self.build_model(cfg))
        self.optimizer = self.build_optimizer(cfg, self.network)
        self.scheduler = self.build_lr_scheduler(cfg, self.optimizer)
        self.model = data_parallel(self.network, broadcast_buffers=False)
        self.data_loader = with_forked_workers(self.build_train_loader(self._loader_cfg))
        self._step = MixedPrecisionStep(
            self.model,
            self.data_loader,
            self.optimizer,
            precision=choose_precision(cfg),
            max_grad_norm=cfg.SOLVER.MAX_GRAD_NORM,
            most_detections=cfg.TEST.DETECTIONS_PER_CROWDED_IMAGE,
        )
        self._splits = {
            s.with_classes(self.class_names).register(): s for s in self.data.validation
        }
        evaluators = [(s, self.build_evaluator(cfg, name)) for name, s in self._splits.items()]
        self.validation = Validation(cfg, self.network, self.class_names, evaluators)
        self.register_hooks(self.build_hooks())

    @classmethod
    def build_model(cls, cfg: CfgNode) -> nn.Module:
        """The model, with no weights loaded yet."""
        model = build_model(cfg)
        check_built(cfg, model)
        return freeze_detector(cfg, model) if cfg.SOLVER.FREEZE_DETECTOR else model

    @classmethod
    def build_mapper(cls, cfg: CfgNode) -> Any:
        """A function from a dataset's record to a training example, as `DatasetMapper` is."""
        return TrainingMapper(cfg, is_train=True)

    @classmethod
    def build_train_loader(cls, cfg: CfgNode) -> Any:
        """An endless iterable of batches. Here `cfg.DATASETS.TRAIN` holds registered names."""
        mapper = cls.build_mapper(cfg)
        swaps = cfg.INPUT.MIRRORED_CLASSES and cfg.INPUT.RANDOM_FLIP == "horizontal"
        if swaps and not isinstance(mapper, TrainingMapper):
            logger.info("INPUT.RANDOM_FLIP is none for this mapper, which may not swap classes.")
            cfg = cfg.clone()
            cfg.INPUT.RANDOM_FLIP = "none"
            mapper = cls.build_mapper(cfg)
        return build_detection_train_loader(cfg, mapper=mapper)

    @classmethod
    def build_optimizer(cls, cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        return build_optimizer(cfg, model)

    @classmethod
    def build_lr_scheduler(cls, cfg: CfgNode, optimizer: torch.optim.Optimizer) -> Any:
        return build_lr_scheduler(cfg, optimizer)

    def build_evaluator(self, cfg: CfgNode, dataset_name: str) -> DatasetEvaluator:
        """The evaluator of a validation split, which is registered with the model's classes.

        The first split's `["bbox"]["AP"]` chooses model_best.pth.
        """
        return Evaluator(cfg, self._splits[dataset_name], self.class_names, trained=self.photos)

    def build_writers(self) -> list[EventWriter]:
        return default_writers(str(self.output), self.max_iter)

    def build_hooks(self) -> list[HookBase]:
        """What runs between steps, in order."""
        test = self.cfg.TEST
        result = [hooks.IterationTimer(), LRScheduler(self.cfg.SOLVER.BASE_LR), ProgressBar()]
        if test.PRECISE_BN.ENABLED and get_bn_modules(self.model):
            loader = with_forked_workers(self.build_train_loader(self._loader_cfg))
            result.append(
                hooks.PreciseBN(test.EVAL_PERIOD, self.model, loader, test.PRECISE_BN.NUM_ITER)
            )
        result.append(self.validation)
        if comm.is_main_process():
            result.append(hooks.PeriodicWriter(self.build_writers(), period=20))
        return result

    def resume_or_load(self, resume: bool = True) -> None:
        """Go on with the run in OUTPUT_DIR if `resume` and there is one; else load MODEL.WEIGHTS.

        Without `resume`, a folder that holds a run is refused.
        """
        last = earlier_run(self.output, resume)
        path = last or self.cfg.MODEL.WEIGHTS
        self.load(read_checkpoint(path) if path else None, resume=last is not None)

    def load(self, checkpoint: Checkpoint | None, *, resume: bool = False) -> None:
        """Take a checkpoint's weights and, with `resume`, its step, optimizer and schedule."""
        frozen = self.cfg.SOLVER.FREEZE_DETECTOR
        self.photos |= checkpoint.photos if checkpoint else frozenset()
        if checkpoint is None:
            if frozen:
                raise InputError("SOLVER.FREEZE_DETECTOR needs a trained detector's weights.")
        elif resume:
            self._resume(checkpoint)
        else:
            load_for_training(self.network, checkpoint, self.class_names)
            if frozen:
                load_for_inference(self.network, checkpoint, ("roi_heads.postprocessor.",))

    def train(self) -> None:
        """Train to the end, then fit the refiner. On Ctrl-C or SIGTERM, raise `Interrupted`."""
        stopped_early = self._awaits_last_phase and self.validation.stalled
        if self.start_iter < self.max_iter and not stopped_early:
            self._train_steps()
        if self._awaits_last_phase:
            self._last_phase()

    def run_step(self) -> None:
        self._step.run_step()

    def save(self, name: str, *, resumable: bool = True) -> None:
        """Write OUTPUT_DIR/`name`.pth. A resumable one becomes the run's last checkpoint."""
        if not comm.is_main_process():
            return
        path = self.output / f"{name}.pth"
        state = {"trainer": self.state_dict(), "awaits_last_phase": self._awaits_last_phase}
        state = state if resumable else {}
        self._write(path, self.network, iteration=self.iter, **state)
        if resumable:
            point_to_last(path)

    def state_dict(self) -> dict[str, Any]:
        step = {"iteration": self.iter} | self._step.state_dict()
        return super().state_dict() | {"_trainer": step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._step.load_state_dict(state["_trainer"])

    def _train_steps(self) -> None:
        self._awaits_last_phase = False
        with DeferredSignals() as signals, EventStorage(self.start_iter) as self.storage:
            self.before_train()
            try:
                for self.iter in range(self.start_iter, self.max_iter):  # noqa: B020
                    self._step_with_hooks(signals)
                    if self._save_what_is_due():
                        break
                if self._awaits_last_phase:
                    self._stop_if_signalled(signals, self.iter)
            finally:
                self.iter += 1  # as Detectron2's hooks expect
                self.after_train()
                self.iter -= 1

    def _last_phase(self) -> None:
        """Fit model_final.pth. It becomes model_best.pth, unless that was clearly better."""
        heads: Any = self.network.roi_heads
        validation = self.validation
        if comm.is_main_process():
            fit_last_phase(self.cfg, self.network, self.data)
        for part in filter(None, (heads.proposal_filter, heads.refiner, heads.postprocessor)):
            state = {name: value.cpu() for name, value in part.state_dict().items()}
            part.load_state_dict(comm.all_gather(state)[0])
        if validation.evaluators:
            validation.results = validation.score("At the end")
            if (
                validation.best - validation.latest <= CLEAR_LEAD
                and box_ap(validation.results) >= validation.best
            ):
                self.save("model_best", resumable=False)
            elif comm.is_main_process():
                self._fit_best()
        self._awaits_last_phase = False
        self.save("model_final")

    def _fit_best(self) -> None:
        path, model = self.output / "model_best.pth", copy.deepcopy(self.network)
        if path.is_file():
            best = read_checkpoint(str(path))
            logger.info("Fitting model_best.pth too, which was better than the last weights.")
            load_for_inference(model, best)
            fit_last_phase(self.cfg, model, self.data)
            self._write(path, model, iteration=best.extra["iteration"])

    def _write(self, path: Path, model: nn.Module, **entries: Any) -> None:
        weights = model.state_dict()
        write_checkpoint(path, weights, self.cfg, self.class_names, photos=self.photos, **entries)

    def _resume(self, checkpoint: Checkpoint) -> None:
        if checkpoint.class_names not in (None, self.class_names):
            raise InputError(
                f"{checkpoint.path} was trained on other classes than the data has now."
            )
        load_for_inference(self.network, checkpoint)
        wanted = [(g["initial_lr"], g["weight_decay"]) for g in self.optimizer.param_groups]
        try:
            self.load_state_dict(checkpoint.extra["trainer"])
        except (KeyError, ValueError) as error:
            raise InputError(
                f"{checkpoint.path} has no optimizer state for this config ({error}). "
                "To start a new run from its weights, pass it as --weights."
            ) from None
        self.start_iter = self.iter + 1
        self._awaits_last_phase = checkpoint.extra.get("awaits_last_phase", False)
        # The loaded state holds the old rates, which overrides may have changed.
        self.scheduler.base_lrs = [rate for rate, _ in wanted]
        groups = self.optimizer.param_groups
        for group, now, (rate, decay) in zip(groups, self.scheduler.get_lr(), wanted):
            group.update(lr=now, initial_lr=rate, weight_decay=decay)
        logger.info("Resuming from %s, with %d steps done.", checkpoint.path, self.start_iter)

    def _step_with_hooks(self, signals: DeferredSignals) -> None:
        self.before_step()
        try:
            if not signals.number:
                self._step.fetch()
        except Exception:  # the signal may also have ended the loader's workers
            if not signals.number:
                raise
        self._stop_if_signalled(signals, self.iter - 1)
        try:
            self.run_step()
        except FloatingPointError as error:
            raise InputError(self._diverged(error)) from None
        try:
            self.after_step()
        except BrokenPipeError:  # the signal may also have ended the reader of the progress bar
            if not signals.number:
                raise

    def _save_what_is_due(self) -> bool:
        """Returns whether the run is finished."""
        validation, period = self.validation, self.cfg.SOLVER.CHECKPOINT_PERIOD
        validated = validation.step == self.iter
        if validated and validation.improved:
            self.save("model_best", resumable=False)
        if self.iter + 1 == self.max_iter or (validated and validation.stalled):
            if self.iter + 1 < self.max_iter:
                logger.info("Stopping early: no gain in %d validations.", validation.since_best)
            self._awaits_last_phase = has_last_phase(self.cfg, self.network)
            self.save("model_final")
            return True
        if validated:
            self.save("model_last")  # a resumed run must know the best AP so far
        if period > 0 and (self.iter + 1) % period == 0:
            self.save(f"model_{self.iter:07d}")
        return False

    def _stop_if_signalled(self, signals: DeferredSignals, last_step: int) -> None:
        """If any process has had a signal, all save the run as of `last_step`, and stop."""
        if not (number := highest(signals.number, self._step.device)):
            return
        self.iter, name = last_step, f"model_{max(last_step, 0):07d}"
        self.save(name)
        comm.synchronize()  # the first process to raise stops the others
        message = f"Interrupted. Saved {self.output / name}.pth; add --resume to go on."
        raise Interrupted(message, number)

    def _diverged(self, error: FloatingPointError) -> str:
        rate = self.cfg.SOLVER.BASE_LR
        cause = f"the learning rate is too high: try SOLVER.BASE_LR {rate / 5:.2g}"
        if self.iter == 0:
            cause = f"the starting weights ({self.cfg.MODEL.WEIGHTS or 'random'}) are unusable"
        elif self._step.precision == torch.float16:
            cause += ", or float16 overflowed: try MODEL.PRECISION float32"
        return f"Training diverged at step {self.iter + 1} ({error}). Most likely {cause}."
