"""Tensors in, tensors out: nothing here imports Detectron2."""

from .duplicate_removal import DuplicateRemoval
from .relation import RelationModule

__all__ = ["DuplicateRemoval", "RelationModule"]
