"""Reads and checks datasets. Importing this package loads neither PyTorch nor Detectron2."""

from .dataset import Dataset, Defect, reindex
from .images import IMAGE_SUFFIXES, read_image, to_8_bit
from .loading import FORMATS, inspect_dataset, load_dataset
from .splits import canonical_split

__all__ = [
    "FORMATS",
    "IMAGE_SUFFIXES",
    "Dataset",
    "Defect",
    "canonical_split",
    "inspect_dataset",
    "load_dataset",
    "read_image",
    "reindex",
    "to_8_bit",
]
