"""Reads and checks datasets. Importing this package loads neither PyTorch nor Detectron2."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .formats import FORMATS

if TYPE_CHECKING:
    from .dataset import Dataset, Defect, reindex
    from .images import IMAGE_SUFFIXES, read_image, to_8_bit
    from .loading import inspect_dataset, load_dataset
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

# Imported on first use: `--help` needs none of them, and `predict` only the images.
_HOMES = {
    **dict.fromkeys(["Dataset", "Defect", "reindex"], ".dataset"),
    **dict.fromkeys(["IMAGE_SUFFIXES", "read_image", "to_8_bit"], ".images"),
    **dict.fromkeys(["inspect_dataset", "load_dataset"], ".loading"),
    "canonical_split": ".splits",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
