"""The method, in plain tensors: nothing here imports Detectron2."""

from .nms.duplicate_removal import DuplicateRemoval
from .nms.overlap_network import OverlapNetwork
from .relation import RelationModule

__all__ = ["DuplicateRemoval", "OverlapNetwork", "RelationModule"]
