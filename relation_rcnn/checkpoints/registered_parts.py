"""Checking that each part that a config names is registered, before any work starts."""

import difflib

from detectron2 import modeling
from detectron2.config import CfgNode

from ..errors import InputError
from ..modeling import POSTPROCESSOR_REGISTRY
from .unknown_keys import flatten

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


def refuse_unregistered(cfg: CfgNode) -> None:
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
            f"with --import {module}, or in Python import it first."
        )
