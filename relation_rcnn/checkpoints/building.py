"""From settings to a model that is ready for inference."""

import logging
from typing import NamedTuple

from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN, build_model

from ..errors import InputError
from ..modeling.guard import check_built
from ..name_lists import Names, listed
from .settings import Settings
from .weights import load_for_inference

logger = logging.getLogger(__name__)

REFINER = "MODEL.REFINER.ENABLED"


class Loaded(NamedTuple):
    cfg: CfgNode
    model: GeneralizedRCNN
    class_names: list[str]


def load_model(settings: Settings, class_names: Names | None = None) -> Loaded:
    """Build the model and load its checkpoint. Class names, given or stored, set NUM_CLASSES."""
    cfg, checkpoint = settings.cfg, settings.checkpoint
    if checkpoint is None:
        raise InputError(
            "The config names no checkpoint, so every layer is random: pass --weights."
        )
    names = listed(class_names) or listed(checkpoint.class_names)
    if names and checkpoint.num_classes not in (None, len(names)):
        raise InputError(
            f"{checkpoint.path} has {checkpoint.num_classes} classes (in its cls_score layer), "
            f"but {len(names)} class names were given."
        )
    if names:
        settings.fit("MODEL.ROI_HEADS.NUM_CLASSES", len(names))
    if any(".contrast." in key for key in checkpoint.weights):  # a file may be older than they are
        settings.fit("MODEL.RELATION.CONTRAST", True)
    refined = checkpoint.weights.get("roi_heads.refiner.fitted")
    if refined and not cfg.MODEL.REFINER.ENABLED and REFINER not in settings.overrides:
        logger.warning("%s has a refiner, which needs %s True.", checkpoint.path, REFINER)
    model = build_model(cfg).eval()
    check_built(cfg, model)
    load_for_inference(model, checkpoint)
    return Loaded(cfg, model, names or [str(i) for i in range(cfg.MODEL.ROI_HEADS.NUM_CLASSES)])
