"""The method, in plain tensors: nothing here imports Detectron2."""

from .duplicate_removal import DuplicateRemoval
from .overlap_network import OverlapNetwork
from .relation import RelationModule

__all__ = ["DuplicateRemoval", "OverlapNetwork", "RelationModule"]
