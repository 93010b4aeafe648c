"""The optimizer, and a schedule that fits the batch and the dataset."""

import logging
import math
from collections import defaultdict
from typing import Any

import torch
from detectron2 import solver as stock
from detectron2.config import CfgNode
from detectron2.layers import FrozenBatchNorm2d
from detectron2.solver.build import get_default_optimizer_params, maybe_add_gradient_clipping
from torch import nn

from ..checkpoints.settings import Settings
from ..errors import InputError

logger = logging.getLogger(__name__)

VALIDATIONS = 8  # in a run, unless TEST.EVAL_PERIOD is set
MIN_STEPS_BETWEEN_VALIDATIONS = 100
OFFSET_LR_FACTOR = 0.01  # for deformable RoI pooling, as in the authors' release


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    solver = cfg.SOLVER
    factors = {}
    for name, parameter in model.named_parameters():
        if name.startswith("backbone.bottom_up."):
            factors[parameter] = solver.BACKBONE_LR_FACTOR
        elif ".relations." in name:
            factors[parameter] = solver.RELATION_LR_FACTOR
        elif name.startswith("roi_heads.box_pooler.offset."):
            factors[parameter] = OFFSET_LR_FACTOR
        elif name.startswith("roi_heads.postprocessor."):
            factors[parameter] = solver.POSTPROCESSOR_LR_FACTOR
    groups = []
    for group in get_default_optimizer_params(
        model,
        base_lr=solver.BASE_LR,
        weight_decay=solver.WEIGHT_DECAY,
        weight_decay_norm=solver.WEIGHT_DECAY_NORM,
        bias_lr_factor=solver.BIAS_LR_FACTOR,
        weight_decay_bias=solver.WEIGHT_DECAY_BIAS,
    ):
        by_factor = defaultdict(list)
        for parameter in group["params"]:
            by_factor[factors.get(parameter, 1.0)].append(parameter)
        groups += [group | {"params": p, "lr": group["lr"] * f} for f, p in by_factor.items()]
    if solver.OPTIMIZER == "SGD":
        sgd = maybe_add_gradient_clipping(cfg, torch.optim.SGD)
        return sgd(groups, lr=solver.BASE_LR, momentum=solver.MOMENTUM, nesterov=solver.NESTEROV)
    if solver.OPTIMIZER == "AdamW":
        return maybe_add_gradient_clipping(cfg, torch.optim.AdamW)(groups, fused=True)
    raise InputError(f"SOLVER.OPTIMIZER is {solver.OPTIMIZER!r}; it must be SGD or AdamW.")


def build_lr_scheduler(cfg: CfgNode, optimizer: torch.optim.Optimizer) -> Any:
    """Detectron2's schedule. Its builds know different names, so it is the one to judge them."""
    try:
        return stock.build_lr_scheduler(cfg, optimizer)
    except ValueError as error:
        name = cfg.SOLVER.LR_SCHEDULER_NAME
        if str(error).startswith("Unknown LR scheduler"):
            raise InputError(
                f"SOLVER.LR_SCHEDULER_NAME is {name!r}, which this Detectron2 lacks. Use "
                "WarmupMultiStepLR or WarmupCosineLR, or override Trainer.build_lr_scheduler."
            ) from None
        raise InputError(f"SOLVER's steps or warm-up do not suit {name}: {error}") from None


def freeze_detector(cfg: CfgNode, model: Any) -> nn.Module:
    """The model, with only its learned NMS left to train."""
    if cfg.MODEL.POSTPROCESSOR.NAME != "LearnedNMS":
        raise InputError("SOLVER.FREEZE_DETECTOR needs MODEL.POSTPROCESSOR.NAME LearnedNMS.")
    for name, parameter in FrozenBatchNorm2d.convert_frozen_batchnorm(model).named_parameters():
        parameter.requires_grad &= name.startswith("roi_heads.postprocessor.")
    return model


def default_epochs(num_images: int, batch_size: int) -> int:
    """12 epochs for 450 images; fewer as the dataset grows, and never too few steps to learn."""
    epochs = min(max(round(12 * math.sqrt(450 / num_images)), 6), 50)
    return max(epochs, math.ceil(300 * batch_size / num_images))


def fit_schedule(
    settings: Settings, num_images: int, epochs: float | None, *, own_optimizer: bool = False
) -> None:
    """Carry a changed length or batch size through to the solver settings that depend on it."""
    solver, written = settings.cfg.SOLVER, settings.before_overrides.SOLVER
    if epochs is not None:
        settings.require("SOLVER.MAX_ITER", math.ceil(epochs * num_images / solver.IMS_PER_BATCH))
    if solver.MAX_ITER < 1:
        raise InputError("Nothing to train: --epochs and SOLVER.MAX_ITER must be above 0.")
    if (stretch := solver.MAX_ITER / written.MAX_ITER) != 1:
        steps = {round(step * stretch) for step in written.STEPS}
        settings.fit("SOLVER.STEPS", tuple(sorted(s for s in steps if 0 < s < solver.MAX_ITER)))
        settings.fit("SOLVER.WARMUP_ITERS", min(written.WARMUP_ITERS, solver.MAX_ITER // 5))
    power = 1.0 if solver.OPTIMIZER == "SGD" else 0.5
    factor = (solver.IMS_PER_BATCH / written.IMS_PER_BATCH) ** power
    settings.fit("SOLVER.BASE_LR", written.BASE_LR * factor)
    if not settings.cfg.TEST.EVAL_PERIOD:
        period = math.ceil(solver.MAX_ITER / VALIDATIONS)
        settings.fit("TEST.EVAL_PERIOD", max(period, MIN_STEPS_BETWEEN_VALIDATIONS))
    optimizer = f"{solver.OPTIMIZER} at a peak learning rate of {solver.BASE_LR:.3g}"
    logger.info(
        "Schedule: %d steps of %d images (%.1f epochs), %s.",
        solver.MAX_ITER,
        solver.IMS_PER_BATCH,
        solver.MAX_ITER * solver.IMS_PER_BATCH / num_images,
        optimizer + ", unless the trainer's build_optimizer changes that" * own_optimizer,
    )
