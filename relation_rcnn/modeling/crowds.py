"""Room for a crowded image, which the images around it do not pay for."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn

STOCK_LIMIT = 100  # detections in an image
PROPOSALS_PER_DETECTION, ANCHORS_PER_DETECTION = 3, 6  # after the RPN's NMS, and before it
# What a post-processor, a stock box predictor and a one-stage detector call their limit.
DETECTION_LIMITS = ("detections_per_image", "test_topk_per_image", "max_detections_per_image")
PROPOSAL_FACTORS = {"pre_nms_topk": ANCHORS_PER_DETECTION, "post_nms_topk": PROPOSALS_PER_DETECTION}
THRESHOLDS = ("score_threshold", "test_score_thresh")  # ours, then stock modules'
ATTRIBUTES = (*THRESHOLDS, *DETECTION_LIMITS, *PROPOSAL_FACTORS, "candidates_per_class")
Limits = dict[str, float]  # by attribute


def crowd_limit(objects: int) -> int:
    """The detections that an image with this many objects needs, or 0 if it is not crowded."""
    return math.ceil(1.2 * objects / 100) * 100 if objects > STOCK_LIMIT else 0


def room_for(model: nn.Module, limit: int) -> AbstractContextManager[None]:
    """Raise the model's limits, within the context, so that it can give `limit` detections.

    No limit is lowered. In training, only the RPN's are raised: the ROI heads and the learned NMS
    then take what each image's own objects need.
    """

    def raised(module: nn.Module, name: str, value: float) -> float:
        if name in PROPOSAL_FACTORS:
            return max(value, PROPOSAL_FACTORS[name] * limit)
        return value if module.training or value < 0 else max(value, limit)

    return _changed(model, (*PROPOSAL_FACTORS, *DETECTION_LIMITS) if limit else (), raised)


def under(limits: Limits, model: nn.Module) -> AbstractContextManager[None]:
    """Give the model these limits within the context."""
    return _changed(model, limits, lambda module, name, value: limits[name])


def limits_of(model: nn.Module) -> Limits:
    """The model's limits and score threshold for inference, as they are now."""
    places = _places(model, ATTRIBUTES)
    return {name: value[False] if isinstance(value, dict) else value for _, name, value in places}


def lower_threshold(model: nn.Module, score: float) -> None:
    """Make sure that the model itself drops no detection that scores above this."""
    for module, name, value in _places(model, THRESHOLDS):
        setattr(module, name, min(value, score))


@contextmanager
def _changed(
    model: nn.Module, names: Collection[str], change: Callable[[nn.Module, str, float], float]
) -> Iterator[None]:
    before = _places(model, names) if names else []
    try:
        for module, name, value in before:
            if isinstance(value, dict):  # the RPN's, whose key is `training`
                setattr(module, name, {mode: change(module, name, value[mode]) for mode in value})
            else:
                setattr(module, name, change(module, name, value))
        yield
    finally:
        for module, name, value in before:
            setattr(module, name, value)


def _places(model: nn.Module, names: Collection[str]) -> list[tuple[nn.Module, str, Any]]:
    """Each module that has one of these attributes, with the attribute's name and value."""
    return [(m, name, vars(m)[name]) for m in model.modules() for name in names if name in vars(m)]
