"""Checking that a config can run as it is written, before any work starts."""

import difflib
import logging

import torch
from detectron2 import modeling
from detectron2.config import CfgNode

from ..errors import InputError
from ..modeling import POSTPROCESSOR_REGISTRY
from ..modeling.guard import check_kind
from .defaults import default_config, own_defaults
from .unknown_keys import UPSTREAM_KEYS, flatten, new_keys

logger = logging.getLogger(__name__)

REGISTRIES = {
    "MODEL.META_ARCHITECTURE": modeling.META_ARCH_REGISTRY,
    "MODEL.BACKBONE.NAME": modeling.BACKBONE_REGISTRY,
    "MODEL.ANCHOR_GENERATOR.NAME": modeling.ANCHOR_GENERATOR_REGISTRY,
    "MODEL.PROPOSAL_GENERATOR.NAME": modeling.PROPOSAL_GENERATOR_REGISTRY,
    "MODEL.RPN.HEAD_NAME": modeling.RPN_HEAD_REGISTRY,
    "MODEL.ROI_HEADS.NAME": modeling.ROI_HEADS_REGISTRY,
    "MODEL.ROI_BOX_HEAD.NAME": modeling.ROI_BOX_HEAD_REGISTRY,
    "MODEL.ROI_MASK_HEAD.NAME": modeling.ROI_MASK_HEAD_REGISTRY,
    "MODEL.ROI_KEYPOINT_HEAD.NAME": modeling.ROI_KEYPOINT_HEAD_REGISTRY,
    "MODEL.SEM_SEG_HEAD.NAME": modeling.SEM_SEG_HEADS_REGISTRY,
    "MODEL.POSTPROCESSOR.NAME": POSTPROCESSOR_REGISTRY,
}


def check_config(cfg: CfgNode, *, training: bool) -> None:
    """Raise an `InputError` that names the first key at fault."""
    values = flatten(cfg)
    for key, default in flatten(own_defaults()).items():
        is_norm = key.endswith(".NORM")  # Detectron2 takes None for no normalisation
        if values.get(key) is None and default is not None and not is_norm:
            raise InputError(f"The config gives {key} no value.")
    _refuse_unregistered(cfg)
    check_kind(cfg)
    _refuse_ignored(cfg, training=training)
    try:
        device = torch.device(cfg.MODEL.DEVICE)
    except RuntimeError:
        raise InputError(f"MODEL.DEVICE is {cfg.MODEL.DEVICE!r}; use cpu or cuda.") from None
    if device.type == "cuda" and not torch.cuda.is_available():
        raise InputError("MODEL.DEVICE is cuda, but PyTorch finds no GPU. Set MODEL.DEVICE cpu.")
    if cfg.MODEL.LOAD_PROPOSALS:
        raise InputError("MODEL.LOAD_PROPOSALS works only with Detectron2's own DefaultTrainer.")


def warn_of_undefined(cfg: CfgNode) -> None:
    """Name every key that a dump or a `CfgNode` added, since any may be a mistake in an edit."""
    if keys := list(new_keys(default_config(), cfg)):
        logger.warning(
            "Neither Detectron2 nor Relation R-CNN has these config keys, so they have no effect "
            "unless your own code reads them: %s.",
            ", ".join(keys),
        )


def _refuse_ignored(cfg: CfgNode, *, training: bool) -> None:
    """Refuse an upstream setting that this build lacks, if the result would differ without it."""
    matters = {
        "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": True,
        "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": training,
        "DATALOADER.REPEAT_SQRT": training and "RepeatFactor" in cfg.DATALOADER.SAMPLER_TRAIN,
        "SOLVER.BASE_LR_END": training and cfg.SOLVER.LR_SCHEDULER_NAME == "WarmupCosineLR",
        "SOLVER.RESCALE_INTERVAL": training,
    }
    values, defined = flatten(cfg), flatten(default_config())
    for key, neutral in UPSTREAM_KEYS.items():
        if matters.get(key) and key not in defined and values.get(key, neutral) != neutral:
            raise InputError(
                f"{key} is {values[key]}, which this build of Detectron2 would ignore. Install "
                f"Detectron2 from its main branch, or set {key} {neutral} to do without it."
            )


def _refuse_unregistered(cfg: CfgNode) -> None:
    """Raise an `InputError` for the first part in use that its registry lacks."""
    model, values = cfg.MODEL, flatten(cfg)
    unused = {
        "MODEL.PROPOSAL_GENERATOR.NAME": model.PROPOSAL_GENERATOR.NAME == "PrecomputedProposals",
        "MODEL.ROI_BOX_HEAD.NAME": not model.ROI_BOX_HEAD.NAME,  # as in C4 and one-stage models
        "MODEL.ROI_MASK_HEAD.NAME": not model.MASK_ON,
        "MODEL.ROI_KEYPOINT_HEAD.NAME": not model.KEYPOINT_ON,
        "MODEL.SEM_SEG_HEAD.NAME": model.META_ARCHITECTURE == "GeneralizedRCNN",
    }
    for key, registry in REGISTRIES.items():
        name = values[key]
        if name in registry or unused.get(key):
            continue
        close = difflib.get_close_matches(name, [known for known, _ in registry], 1, cutoff=0.8)
        hint = f" Did you mean {close[0]}?" if close else ""
        module = "detectron2.projects.point_rend" if "PointRend" in name else "MODULE"
        raise InputError(
            f"{key} is {name!r}, which is not registered.{hint} Name the module that registers it "
            f"with --import {module}, or imports= in Python."
        )
