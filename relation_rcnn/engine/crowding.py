"""Raising the limits that would otherwise cut a crowded image's detections short."""

import logging
import math
from collections.abc import Collection

from detectron2.config import CfgNode

logger = logging.getLogger(__name__)

LIMIT, STOCK_LIMIT = "TEST.DETECTIONS_PER_IMAGE", 100


def make_room_for_crowds(cfg: CfgNode, explicit: Collection[str], most_objects: int = 0) -> None:
    """Fit the detection limit to the data, and the proposals to it. `explicit` keys stay."""

    def raise_to(section: CfgNode, key: str, value: int) -> bool:
        name = key.rpartition(".")[2]
        if key in explicit or not 0 <= section[name] < value:
            return False
        section[name] = value
        logger.info("Raised %s to %d, to make room for crowded images.", key, value)
        return True

    crowded = most_objects > STOCK_LIMIT
    raised = crowded and raise_to(cfg.TEST, LIMIT, math.ceil(1.2 * most_objects / 100) * 100)
    limit, rpn = cfg.TEST.DETECTIONS_PER_IMAGE, cfg.MODEL.RPN
    # A config that chose both numbers is left alone, unless its proposals cannot fill the limit.
    if limit > STOCK_LIMIT and (raised or LIMIT in explicit or limit > rpn.POST_NMS_TOPK_TEST):
        for mode in ("TEST", "TRAIN"):
            raise_to(rpn, f"MODEL.RPN.POST_NMS_TOPK_{mode}", 3 * limit)
            raise_to(rpn, f"MODEL.RPN.PRE_NMS_TOPK_{mode}", 6 * limit)
