"""Relation Networks for Object Detection, as a Detectron2 extension."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .errors import InputError

if TYPE_CHECKING:
    from .config import add_relation_config
    from .inference.detector import Detector
    from .training.trainer import Trainer

__all__ = ["Detector", "InputError", "Trainer", "add_relation_config"]

# Imported on first use: `relation-rcnn --help` needs no torch, and `layers` no Detectron2.
_HOMES = {
    "add_relation_config": ".config",
    "Detector": ".inference.detector",
    "Trainer": ".training.trainer",
}

MISSING_DETECTRON2 = (
    "Relation R-CNN needs Detectron2, which is not on PyPI. Install it with "
    "`conda install -c conda-forge detectron2`, or build it from "
    "github.com/facebookresearch/detectron2. In a clone, `make setup` creates a whole environment."
)


def __getattr__(name: str) -> Any:
    if name == "layers":
        return import_module(".layers", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if find_spec("detectron2") is None:
        raise ModuleNotFoundError(MISSING_DETECTRON2, name="detectron2")
    return getattr(import_module(_HOMES[name], __name__), name)
