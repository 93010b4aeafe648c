"""The optimizer, and a schedule that fits the batch and the dataset."""

import logging
import math
from collections import defaultdict
from collections.abc import Collection

import torch
from detectron2.config import CfgNode
from detectron2.solver.build import get_default_optimizer_params, maybe_add_gradient_clipping
from torch import nn

from ..errors import InputError

logger = logging.getLogger(__name__)

VALIDATIONS = 8  # in a run, unless TEST.EVAL_PERIOD is set
MIN_STEPS_BETWEEN_VALIDATIONS = 100


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    solver = cfg.SOLVER
    factors = {}
    for name, parameter in model.named_parameters():
        if name.startswith("backbone.bottom_up."):
            factors[parameter] = solver.BACKBONE_LR_FACTOR
        elif ".relations." in name:
            factors[parameter] = solver.RELATION_LR_FACTOR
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


def default_epochs(num_images: int, batch_size: int) -> int:
    """12 epochs for 450 images; fewer as the dataset grows, and never too few steps to learn."""
    epochs = min(max(round(12 * math.sqrt(450 / num_images)), 6), 50)
    return max(epochs, math.ceil(300 * batch_size / num_images))


def fit_schedule(
    cfg: CfgNode, written: CfgNode, explicit: Collection[str], num_images: int, epochs: float | None
) -> None:
    """Carry a changed length or batch size through to the solver settings that depend on it.

    Args:
        written: the SOLVER node before the overrides.
        explicit: the overridden keys, which are left as they are.
    """
    solver = cfg.SOLVER
    if epochs is not None:
        solver.MAX_ITER = math.ceil(epochs * num_images / solver.IMS_PER_BATCH)
    if solver.MAX_ITER < 1:
        raise InputError("Nothing to train: --epochs and SOLVER.MAX_ITER must be above 0.")
    stretch = solver.MAX_ITER / written.MAX_ITER
    if stretch != 1 and "SOLVER.STEPS" not in explicit:
        steps = {round(step * stretch) for step in written.STEPS}
        solver.STEPS = tuple(sorted(step for step in steps if 0 < step < solver.MAX_ITER))
    if stretch != 1 and "SOLVER.WARMUP_ITERS" not in explicit:
        solver.WARMUP_ITERS = min(written.WARMUP_ITERS, solver.MAX_ITER // 5)
    if "SOLVER.BASE_LR" not in explicit:
        power = 1.0 if solver.OPTIMIZER == "SGD" else 0.5
        solver.BASE_LR *= (solver.IMS_PER_BATCH / written.IMS_PER_BATCH) ** power
    if not cfg.TEST.EVAL_PERIOD and "TEST.EVAL_PERIOD" not in explicit:
        period = math.ceil(solver.MAX_ITER / VALIDATIONS)
        cfg.TEST.EVAL_PERIOD = max(period, MIN_STEPS_BETWEEN_VALIDATIONS)
    logger.info(
        "Schedule: %d steps of %d images (%.1f epochs), %s at a peak learning rate of %.3g.",
        solver.MAX_ITER,
        solver.IMS_PER_BATCH,
        solver.MAX_ITER * solver.IMS_PER_BATCH / num_images,
        solver.OPTIMIZER,
        solver.BASE_LR,
    )
