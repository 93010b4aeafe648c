"""Room for a crowded image, which the images around it do not pay for."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from detectron2.modeling.proposal_generator import RPN
from torch import nn

STOCK_LIMIT = 100  # detections in an image
PROPOSALS_PER_DETECTION, ANCHORS_PER_DETECTION = 3, 6  # after the RPN's NMS, and before it
# What a post-processor, a stock box predictor and a one-stage detector call their limit.
DETECTION_LIMITS = ("detections_per_image", "test_topk_per_image", "max_detections_per_image")


def crowd_limit(objects: int) -> int:
    """The detections that an image with this many objects needs, or 0 if it is not crowded."""
    return math.ceil(1.2 * objects / 100) * 100 if objects > STOCK_LIMIT else 0


@contextmanager
def room_for(model: nn.Module, limit: int) -> Iterator[None]:
    """Raise the model's limits, within the context, so that it can give `limit` detections.

    No limit is lowered. In training, only the RPN's are raised: the ROI heads and the learned NMS
    then take what each image's own objects need.
    """
    before: list[tuple[nn.Module, str, Any]] = []

    def change(module: nn.Module, name: str, value: Any) -> None:
        before.append((module, name, getattr(module, name)))
        setattr(module, name, value)

    factors = {"pre_nms_topk": ANCHORS_PER_DETECTION, "post_nms_topk": PROPOSALS_PER_DETECTION}
    for module in model.modules() if limit else ():
        if isinstance(module, RPN):
            for name, factor in factors.items():
                counts = getattr(module, name).items()
                change(module, name, {mode: max(count, factor * limit) for mode, count in counts})
        for name in DETECTION_LIMITS:
            if not module.training and 0 <= getattr(module, name, -1) < limit:
                change(module, name, limit)
    try:
        yield
    finally:
        for module, name, value in before:
            setattr(module, name, value)
