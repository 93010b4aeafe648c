"""Relation Networks for Object Detection, as a Detectron2 extension."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .errors import InputError, Interrupted

if TYPE_CHECKING:
    from .config import add_relation_config
    from .deployment.export_run import export
    from .evaluation.eval_run import evaluate
    from .inference.detector import Detector
    from .inference.predict_run import predict
    from .training.train_run import train
    from .training.trainer import Trainer
    from .upgrading.upgrade_run import upgrade

__all__ = [
    "Detector",
    "InputError",
    "Interrupted",
    "Trainer",
    "add_relation_config",
    "evaluate",
    "export",
    "predict",
    "train",
    "upgrade",
]

# Imported on first use: `relation-rcnn --help` needs no torch, and `layers` no Detectron2.
_HOMES = {
    "add_relation_config": ".config",
    "Detector": ".inference.detector",
    "Trainer": ".training.trainer",
    "train": ".training.train_run",
    "predict": ".inference.predict_run",
    "evaluate": ".evaluation.eval_run",
    "upgrade": ".upgrading.upgrade_run",
    "export": ".deployment.export_run",
}

MISSING_DETECTRON2 = (
    "Relation R-CNN needs Detectron2, which is not on PyPI. Install it with "
    "`conda install -c conda-forge detectron2`, or build it from "
    "github.com/facebookresearch/detectron2. In a clone, `make setup` creates a whole environment. "
    "Only `predict --weights FILE.onnx`, with no tiles or overrides, runs without it."
)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name == "layers":
        return import_module(".layers", __name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name != "predict" and find_spec("detectron2") is None:  # it runs ONNX files without
        raise ModuleNotFoundError(MISSING_DETECTRON2, name="detectron2")
    return getattr(import_module(_HOMES[name], __name__), name)
