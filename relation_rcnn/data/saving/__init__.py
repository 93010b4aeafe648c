"""Writes images and their labels as a new dataset, in a layout that labelling tools import."""

from .new_dataset import NewDataset, distinct_stems
from .outlines import outlines

__all__ = ["NewDataset", "distinct_stems", "outlines"]
