"""The end of a run: fitting the refiner, the learned NMS again and the proposal filter."""

import logging
import math
from dataclasses import replace

from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN

from ..modeling import LearnedNMS
from ..upgrading.frozen_detector import THRESHOLD
from ..upgrading.learned_parts import PartFitter, default_steps, log_choice
from .training_data import TrainingData

logger = logging.getLogger(__name__)

MAX_VALIDATION_IMAGES = 1000


def has_last_phase(cfg: CfgNode, model: GeneralizedRCNN) -> bool:
    """Whether the model has a refiner. Says so if the config asks for one in vain."""
    present = getattr(getattr(model, "roi_heads", None), "refiner", None) is not None
    if cfg.MODEL.REFINER.ENABLED and not present:
        logger.info("No refiner is fitted: that needs MODEL.ROI_HEADS.NAME RelationROIHeads.")
    return present


def fit_last_phase(cfg: CfgNode, model: GeneralizedRCNN, data: TrainingData) -> None:
    """Fit the parts as `upgrade` does, and load those that gain into `model`."""
    validation = next((split for split in data.validation if split.objects), None)
    if validation:  # other processes wait meanwhile, and would time out
        stride = math.ceil(len(validation.records) / MAX_VALIDATION_IMAGES)
        if stride > 1:
            validation = replace(
                validation, records=validation.records[::stride], catalog_name=None
            )
    steps = min(default_steps(data.num_images), 2 * cfg.SOLVER.MAX_ITER)
    fitter = PartFitter(cfg, model, data.class_names, data.train, validation, steps=steps)
    fitter.fit_refiner()
    heads, parts = model.roi_heads, fitter.parts
    if isinstance(heads.postprocessor, LearnedNMS):
        fitter.fit_learned_nms()
    fitter.fit_filter()
    if parts.filter_threshold is not None:
        heads.proposal_filter.threshold.fill_(parts.filter_threshold)
    assert parts.refiner is not None
    heads.refiner.load_state_dict(parts.refiner.state_dict())
    heads.postprocessor.load_state_dict(parts.postprocessor.state_dict())
    if validation:
        logger.info("The parts are compared with every score above %g kept.", THRESHOLD)
    log_choice(parts)
