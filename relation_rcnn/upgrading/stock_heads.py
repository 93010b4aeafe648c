"""Putting relation ROI heads in the place of a detector's own, with the same detections."""

import re

from detectron2.modeling import ROI_HEADS_REGISTRY

from ..checkpoints.format import Checkpoint
from ..checkpoints.settings import Settings
from ..errors import InputError
from ..modeling import RelationROIHeads
from ..modeling.guard import require_rcnn

RELATION_HEADS = {
    "StandardROIHeads": "RelationROIHeads",
    "Res5ROIHeads": "RelationROIHeads",
    "PointRendROIHeads": "RelationROIHeads",
    "CascadeROIHeads": "RelationCascadeROIHeads",
}


def use_relation_heads(settings: Settings) -> None:
    """Make room for the new parts, while the model detects as the one that was given."""
    model, checkpoint = settings.cfg.MODEL, settings.checkpoint
    require_rcnn(settings.cfg, "upgrade")
    given = model.ROI_HEADS.NAME
    heads = RELATION_HEADS.get(given, given)
    if not issubclass(ROI_HEADS_REGISTRY.get(heads), RelationROIHeads):
        raise InputError(
            f"upgrade would lose what {given} adds to the stock ROI heads. Derive it from "
            "relation_rcnn.modeling.RelationROIHeads or, if it differs only in training, set "
            "MODEL.ROI_HEADS.NAME to its base class."
        )
    if settings.cfg.TEST.AUG.ENABLED:
        raise InputError("upgrade fits on single views: set TEST.AUG.ENABLED False.")
    settings.require("MODEL.ROI_HEADS.NAME", heads)
    if given == "Res5ROIHeads":  # it ignores these keys, by which relation heads know a C4 model
        for key, value in (("NAME", ""), ("NUM_FC", 0), ("NUM_CONV", 0)):
            settings.require(f"MODEL.ROI_BOX_HEAD.{key}", value)
    if given == "PointRendROIHeads" and checkpoint:
        _rename_old_point_rend(checkpoint)
    settings.fit("MODEL.REFINER.ENABLED", True)
    settings.fit("MODEL.ROI_HEADS.FILTER_PROPOSALS", True)
    if model.POSTPROCESSOR.NAME == "LearnedNMS" and not (checkpoint and checkpoint.has_learned_nms):
        settings.require("MODEL.POSTPROCESSOR.NAME", "NMS")  # stock weights under a relation config


def _rename_old_point_rend(checkpoint: Checkpoint) -> None:
    """Take the parameter names of PointRend's first release, as `PointRendROIHeads` does."""
    checkpoint.weights = {
        re.sub(r"^roi_heads\.mask_(point|coarse)_head", r"roi_heads.mask_head.\1_head", key): value
        for key, value in checkpoint.weights.items()
    }
