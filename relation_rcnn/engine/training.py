"""A whole training run: from what the user typed to a folder of results."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import FrozenBatchNorm2d
from detectron2.modeling import GeneralizedRCNN, build_model
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng

from ..errors import InputError
from . import configs
from .checkpoints import Checkpoint
from .console import log_file
from .crowding import make_room_for_crowds
from .datasets import Datasets, Split
from .reports import write_reports, write_training_curves
from .runs import earlier_run
from .solver import default_epochs, fit_schedule
from .trainer import Trainer
from .weights import load_for_inference, load_for_training

logger = logging.getLogger(__name__)


def train(
    config_file: str | None = None,
    weights: str | None = None,
    opts: Sequence[Any] = (),
    *,
    epochs: float | None = None,
    resume: bool = False,
) -> None:
    """Train on the data that the config names, into its OUTPUT_DIR."""
    explicit = configs.overrides(opts)
    cfg, start, resumed = _configure(config_file, weights, opts, resume)
    written = cfg.SOLVER.clone()
    configs.merge_overrides(cfg, opts)
    cfg.MODEL.WEIGHTS = start.path if start else ""
    if cfg.DATASETS.ROOT:  # so that the run resumes from any folder
        cfg.DATASETS.ROOT = os.path.abspath(cfg.DATASETS.ROOT)
    output = Path(cfg.OUTPUT_DIR)
    if cfg.SOLVER.IMS_PER_BATCH < 1 or cfg.SOLVER.IMS_PER_BATCH % comm.get_world_size():
        raise InputError(
            f"SOLVER.IMS_PER_BATCH ({cfg.SOLVER.IMS_PER_BATCH}) must be a positive multiple of "
            f"the number of processes ({comm.get_world_size()})."
        )

    if cfg.MODEL.DEVICE == "cpu" and comm.get_world_size() > 1 and torch.cuda.is_available():
        raise InputError('To train on several CPU processes here, set CUDA_VISIBLE_DEVICES="".')

    splits, validation = _open_data(cfg, start, resumed)
    make_room_for_crowds(cfg, explicit, max(s.most_objects for s in splits + validation))
    class_names = splits[0].classes
    num_images = sum(len(split.records) for split in splits)
    if epochs is None and not (config_file or resumed or "SOLVER.MAX_ITER" in explicit):
        epochs = default_epochs(num_images, cfg.SOLVER.IMS_PER_BATCH)
    fit_schedule(cfg, written, explicit, num_images, epochs)
    cfg = Trainer.auto_scale_workers(cfg, comm.get_world_size())

    step = start.extra.get("iteration", -1) + 1 if start and resumed else 0
    if step >= cfg.SOLVER.MAX_ITER:
        logger.info("The run in %s is finished. Raise --epochs to train it further.", output)
        return
    seed_all_rng(None if cfg.SEED < 0 else cfg.SEED + comm.get_rank() + 1000 * step)
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    model = build_model(cfg)
    if start and resumed:
        load_for_inference(model, start)
    elif start:
        load_for_training(model, start, class_names)

    if cfg.SOLVER.FREEZE_DETECTOR:
        _freeze_detector(cfg, model, start)

    comm.synchronize()  # every process has looked at the folder before one writes to it
    with log_file(output):
        if comm.is_main_process():
            (output / "config.yaml").write_text(cfg.dump(), encoding="utf-8")
            if not resumed:
                (output / "metrics.json").unlink(missing_ok=True)
        trainer = Trainer(cfg, model, splits, validation)
        if start and resumed:
            trainer.resume(start)
            logger.info("Resuming from %s, with %d steps done.", start.path, step)
        trainer.train()
        if comm.is_main_process():
            _report(trainer)


def _configure(
    config_file: str | None, weights: str | None, opts: Sequence[Any], resume: bool
) -> tuple[CfgNode, Checkpoint | None, bool]:
    """The config without its SOLVER overrides, the checkpoint to start from, and if it resumes."""
    explicit = configs.overrides(opts)
    typed = configs.typed_config(config_file, opts)
    last = earlier_run(Path(typed.OUTPUT_DIR), resume)
    if resume and not (last or config_file or any(k.startswith("DATASETS.") for k in explicit)):
        raise InputError(f"{typed.OUTPUT_DIR} holds no run to resume. Check --output.")
    if not (config_file or weights or last or explicit.get("MODEL.WEIGHTS")):
        config_file = configs.TINY if typed.MODEL.DEVICE == "cpu" else configs.FPN
        logger.info("Config: %s, the default on %s.", Path(config_file).name, typed.MODEL.DEVICE)
    others = configs.as_opts({k: v for k, v in explicit.items() if not k.startswith("SOLVER.")})
    cfg, start = configs.load_config(config_file, last or weights, others)
    if start and last and start.config:
        # The run's own config holds what was fitted to its data and to flags not repeated now.
        logger.info("Settings come from %s; only overrides and flags change them.", last)
        cfg = configs.default_config()
        configs.merge_stored(cfg, start, list(start.config))
        cfg.MODEL.DEVICE, cfg.OUTPUT_DIR = typed.MODEL.DEVICE, typed.OUTPUT_DIR
    return cfg, start, last is not None


def _open_data(
    cfg: CfgNode, start: Checkpoint | None, resumed: bool
) -> tuple[list[Split], list[Split]]:
    """The training and validation splits, on one list of classes, which `cfg` is set to."""
    datasets = Datasets(cfg)
    splits, validation = datasets.train(), datasets.test()
    names = list(dict.fromkeys(name for split in splits for name in split.classes))
    if start and resumed and start.class_names not in (None, names):
        raise InputError(f"{start.path} was trained on other classes than the data has now.")
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(names)
    if cfg.MODEL.KEYPOINT_ON and splits[0].keypoint_names:
        cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS = len(splits[0].keypoint_names)
    masks = (b.get("segmentation") for s in splits for b in s.objects if not b.get("iscrowd"))
    if any(isinstance(mask, dict) for mask in masks):  # run-length codes
        cfg.INPUT.MASK_FORMAT = "bitmask"
    sizes = ", ".join(f"{split.label} ({len(split.records)})" for split in splits + validation)
    logger.info("Images: %s. Classes: %d.", sizes, len(names))
    return [split.with_classes(names) for split in splits], validation


def _freeze_detector(cfg: CfgNode, model: GeneralizedRCNN, start: Checkpoint | None) -> None:
    if cfg.MODEL.POSTPROCESSOR.NAME != "LearnedNMS" or start is None:
        raise InputError(
            "SOLVER.FREEZE_DETECTOR needs LearnedNMS and a trained detector's weights."
        )
    load_for_inference(model, start, to_train=("roi_heads.postprocessor.",))
    FrozenBatchNorm2d.convert_frozen_batchnorm(model).requires_grad_(False)
    model.roi_heads.postprocessor.requires_grad_(True)


def _report(trainer: Trainer) -> None:
    write_training_curves(trainer.output)
    if trainer.evaluators:
        write_reports(trainer.output, trainer.evaluators)
    best = "model_best.pth, " * bool(trainer.evaluators)
    logger.info("Wrote %smodel_final.pth and the reports to %s", best, trainer.output)
