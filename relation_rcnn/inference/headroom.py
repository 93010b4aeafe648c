"""Which limits an image needs, by what it gave under lower ones, so that a crowd is found whole."""

from collections.abc import Collection
from typing import NamedTuple

from detectron2.structures import Instances
from torch import Tensor, nn

from ..modeling.crowds import DETECTION_LIMITS, THRESHOLDS, Limits, limits_of
from .proposal_count import LOWEST_CHANCE, proposals_needed

MAX_DETECTIONS, MAX_PROPOSALS = 5_000, 20_000
MAX_MASK_BYTES = 4 * 2**30  # with TEST.AUG, which pastes each mask into the whole image
GROWTH = 2.5  # a rerun has room for this many times the objects that were found

DETECTIONS = "TEST.DETECTIONS_PER_IMAGE"


class Room(NamedTuple):
    """A limit on the boxes that lead to detections."""

    key: str
    attribute: str
    ceiling: int
    factor: int = 1  # on its size in a rerun


# The learned NMS's budget for a whole image follows its detection limit.
ROOMS = (
    Room("MODEL.RPN.POST_NMS_TOPK_TEST", "post_nms_topk", MAX_PROPOSALS),
    Room("MODEL.RPN.PRE_NMS_TOPK_TEST", "pre_nms_topk", 4 * MAX_PROPOSALS, factor=2),
    Room("MODEL.POSTPROCESSOR.LEARNED_NMS.CANDIDATES_PER_CLASS", "candidates_per_class", 2_000),
)


class Headroom:
    """Works out the limits that an image needs, from what it gave under lower ones.

    Args:
        threshold: the lowest score that is wanted.
        fixed: the config keys that the user set. Their limits stay as they are.
    """

    def __init__(self, model: nn.Module, threshold: float, fixed: Collection[str]) -> None:
        self._threshold = threshold
        # A limit of 0 or less is switched off.
        self._usual = {name: value for name, value in limits_of(model).items() if value > 0}
        self._rooms = [r for r in ROOMS if r.key not in fixed and r.attribute in self._usual]
        self._detections = [] if DETECTIONS in fixed else [*self._usual.keys() & DETECTION_LIMITS]

    def needed(self, found: Instances, tried: Limits | None = None) -> Limits | None:
        """Higher limits, if `found` fills one of those `tried` (by default, the model's own)."""
        limits = tried or self._usual
        proposals, most = proposals_needed(found.scores), _most_detections(found)
        passing = int((found.scores >= self._threshold).sum())
        # Empty boxes are dropped after the limit, so a full list may be a little short of it.
        full = any(limits[n] < most and passing >= 0.9 * limits[n] for n in self._detections)
        if not (full or any(limits[r.attribute] < min(proposals, r.ceiling) for r in self._rooms)):
            return None
        wanted = dict.fromkeys(self._detections, most)
        for room in self._rooms:
            wanted[room.attribute] = min(round(GROWTH * room.factor * proposals), room.ceiling)
        # Thousands of boxes that are not wanted would each get a mask.
        floor = dict.fromkeys(THRESHOLDS, min(self._threshold, LOWEST_CHANCE))
        return {name: max(limits[name], size) for name, size in wanted.items()} | floor

    def limit_reached(self, found: Instances) -> str | None:
        """The limit that leaves this image's final detections incomplete, if one does."""
        passing = int((found.scores >= self._threshold).sum())
        for name in self._detections:
            if passing >= (most := max(self._usual[name], _most_detections(found))):
                return f"the limit of {most:,} detections"
        proposals = proposals_needed(found.scores)
        for room in self._rooms:
            if proposals > (most := max(self._usual[room.attribute], room.ceiling)):
                return f"the limit of {most:,} for {room.key}"
        return None


def _most_detections(found: Instances) -> int:
    if not isinstance(found.get_fields().get("pred_masks"), Tensor):
        return MAX_DETECTIONS
    height, width = found.image_size
    return min(MAX_DETECTIONS, max(MAX_MASK_BYTES // (height * width), 100))
