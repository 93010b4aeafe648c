"""A whole training run: from what the user typed to a folder of results."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from inspect import getattr_static
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer
from detectron2.utils import comm

from ..checkpoints.keywords import AnyPath, Opts, overrides
from ..checkpoints.merging import ConfigSource
from ..checkpoints.provenance import open_datasets
from ..checkpoints.settings import Settings
from ..checkpoints.user_modules import Imports, importing
from ..data.named_splits import photos_in
from ..errors import InputError
from ..evaluation.evaluator import Evaluator
from ..evaluation.plots import write_training_curves
from ..evaluation.reports import write_reports
from ..outputs.calls import command
from ..outputs.console import log_file
from ..outputs.run_folder import Run, claimed
from ..outputs.writing import atomic_write, naming, write_json
from ..seeding import seeded
from .launch import launch
from .solver import default_epochs, fit_schedule
from .trainer import Trainer
from .training_data import TrainingData, fit_tiles

logger = logging.getLogger(__name__)


@command
@importing
def train(
    *,
    data: AnyPath | None = None,
    format: str | None = None,
    output: AnyPath | None = None,
    weights: AnyPath | None = None,
    config_file: ConfigSource | None = None,
    opts: Opts = (),
    imports: Imports = (),
    epochs: float | None = None,
    seed: int | None = None,
    masks: bool = False,
    resume: bool = False,
    num_gpus: int = 1,
    trainer_class: type[Trainer] = Trainer,
) -> Run:
    """Fine-tune a detector, as `relation-rcnn train` does.

    Args:
        data: a dataset's folder, a YOLO data.yaml or a COCO JSON file. Default: the config's.
        format: which labels to read, in a folder that holds more than one kind.
        output: the run's folder. Default: the config's OUTPUT_DIR.
        weights: the checkpoint to start from. Default: the config's.
        config_file: a YAML file or a `CfgNode`. Default: the checkpoint's, or one for the device.
        opts: config overrides, as `["KEY", value, ...]` or a dictionary.
        imports: your own modules, as `--import` takes them.
        epochs: default: the config file's length or, with no file, by the dataset's size.
        seed: makes the run repeatable.
        masks: also train a mask head.
        resume: go on with the run in `output`.
        num_gpus: processes to start. Each imports the main script, as `multiprocessing` does.
        trainer_class: a subclass of `Trainer`, to train in your own way.

    Returns:
        The run's folder, checkpoints and validation results.

    Raises:
        InputError: for a mistake in the arguments, the config or the data.
        Interrupted: after Ctrl-C or SIGTERM, once a checkpoint to resume from is saved.
    """
    opts = overrides(opts, data=data, format=format, output=output, seed=seed, masks=masks or None)
    folder = Path(Settings(config_file, opts).cfg.OUTPUT_DIR)
    job = partial(_train_here, folder, config_file, weights, opts, epochs, resume, trainer_class)
    launch(job, num_gpus)
    return Run.in_folder(folder)


@command  # again, for a process that `launch` starts
def _train_here(
    folder: Path,
    config_file: ConfigSource | None,
    weights: AnyPath | None,
    opts: Sequence[Any],
    epochs: float | None,
    resume: bool,
    trainer_class: type[Trainer],
) -> None:
    """This process's part of the run."""
    with claimed(folder):
        settings = Settings.for_training(config_file, weights, opts, resume)
        has_length = config_file or settings.resumed or "SOLVER.MAX_ITER" in settings.overrides
        _check_processes(settings.cfg)
        data = _open_data(settings)
        if epochs is None and not has_length:
            epochs = default_epochs(data.num_images, settings.cfg.SOLVER.IMS_PER_BATCH)
        own = (
            getattr_static(trainer_class, "build_optimizer") is not vars(Trainer)["build_optimizer"]
        )
        fit_schedule(settings, data.num_images, epochs, own_optimizer=own)
        _run(settings, data, trainer_class)
        comm.synchronize()  # every process reads the results that the first one writes


def _run(settings: Settings, data: TrainingData, trainer_class: type[Trainer]) -> None:
    start, resumed = settings.checkpoint, settings.resumed
    cfg = DefaultTrainer.auto_scale_workers(settings.cfg, comm.get_world_size())
    output = Path(cfg.OUTPUT_DIR)

    step = start.extra.get("iteration", -1) + 1 if start and resumed else 0
    if step >= cfg.SOLVER.MAX_ITER and not (start and start.extra.get("awaits_last_phase")):
        logger.info("The run in %s is finished. Raise --epochs to train it further.", output)
        return
    comm.synchronize()  # every process has looked at the folder before one writes to it
    seed = None if cfg.SEED < 0 else cfg.SEED + comm.get_rank() + 1000 * step
    with seeded(seed), _cudnn_benchmark(cfg.CUDNN_BENCHMARK), log_file(output):
        if comm.is_main_process() and not resumed:
            (output / "metrics.json").unlink(missing_ok=True)
        trainer = trainer_class(cfg, data)
        trainer.load(start, resume=resumed)
        if comm.is_main_process():
            with atomic_write(output / "config.yaml") as file:
                file.write(cfg.dump().encode())
        with naming(output):  # Detectron2's writers do not say which file a full disk stopped
            trainer.train()
        if comm.is_main_process():
            _report(trainer)


def _check_processes(cfg: CfgNode) -> None:
    processes = comm.get_world_size()
    if cfg.SOLVER.IMS_PER_BATCH < 1 or cfg.SOLVER.IMS_PER_BATCH % processes:
        raise InputError(
            f"SOLVER.IMS_PER_BATCH ({cfg.SOLVER.IMS_PER_BATCH}) must be a positive multiple of "
            f"the number of processes ({processes})."
        )
    if cfg.MODEL.DEVICE == "cpu" and processes > 1 and torch.cuda.is_available():
        raise InputError('To train on several CPU processes here, set CUDA_VISIBLE_DEVICES="".')


def _open_data(settings: Settings) -> TrainingData:
    """Read the data, and fit the model's settings to it."""
    cfg = settings.cfg
    if cfg.DATASETS.ROOT:  # so that the run resumes from any folder
        settings.require("DATASETS.ROOT", os.path.abspath(os.path.expanduser(cfg.DATASETS.ROOT)))
    datasets = open_datasets(settings)
    data = TrainingData.open(cfg, datasets)
    splits = data.train + data.validation
    sizes = ", ".join(f"{split.label} ({len(split.records)})" for split in splits)
    logger.info("Images: %s. Classes: %d.", sizes, len(data.class_names))
    for split in data.validation if datasets.trained and not settings.resumed else ():
        if datasets.trained & photos_in([split]):
            message = "The starting weights, %s, were already trained on images in %s."
            logger.info(message, cfg.MODEL.WEIGHTS, split.label)

    settings.require("MODEL.ROI_HEADS.NUM_CLASSES", len(data.class_names))
    if cfg.MODEL.KEYPOINT_ON and (keypoints := data.train[0].keypoint_names):
        settings.require("MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS", len(keypoints))
    masks = (b.get("segmentation") for s in data.train for b in s.objects if not b.get("iscrowd"))
    if any(isinstance(mask, dict) for mask in masks):  # run-length codes
        settings.require("INPUT.MASK_FORMAT", "bitmask")
    settings.fit_to_crowds(max(split.most_objects for split in splits))
    settings.fit_mirroring(data.train, data.class_names)
    return fit_tiles(settings, data)


@contextmanager
def _cudnn_benchmark(enabled: bool) -> Iterator[None]:
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, enabled
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def _report(trainer: Trainer) -> None:
    write_training_curves(trainer.output)
    evaluators = [evaluator for _, evaluator in trainer.validation.evaluators]
    if not evaluators:
        logger.info("Wrote model_final.pth and the reports to %s", trainer.output)
        return
    if all(isinstance(evaluator, Evaluator) for evaluator in evaluators):
        write_reports(trainer.output, evaluators)
    else:
        write_json(trainer.output / "results.json", trainer.validation.results)
    logger.info("Wrote model_best.pth, model_final.pth and the reports to %s", trainer.output)
