"""Writes images and their labels as a new dataset, in a layout that labelling tools import."""

from .label_files import WRITERS
from .new_dataset import NewDataset, distinct_stems
from .outlines import outlines

__all__ = ["WRITERS", "NewDataset", "distinct_stems", "outlines"]
