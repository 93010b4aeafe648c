"""From a checkpoint and a config to a model that is ready for inference."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN, build_model

from ..errors import InputError
from .checkpoints import Checkpoint
from .configs import load_config, overrides
from .weights import load_for_inference


class Loaded(NamedTuple):
    cfg: CfgNode
    model: GeneralizedRCNN
    class_names: list[str]


def load_model(
    config_file: str | None,
    weights: str | None,
    opts: Sequence[Any] = (),
    class_names: Sequence[str] | None = None,
) -> Loaded:
    cfg, checkpoint = load_config(config_file, weights, opts)
    return build_loaded(cfg, checkpoint, opts, class_names)


def build_loaded(
    cfg: CfgNode,
    checkpoint: Checkpoint | None,
    opts: Sequence[Any] = (),
    class_names: Sequence[str] | None = None,
) -> Loaded:
    """Class names, given or stored, set the number of classes unless `opts` does."""
    if checkpoint is None:
        raise InputError(
            "The config names no checkpoint, so every layer is random: pass --weights."
        )
    names = list(class_names or checkpoint.class_names or [])
    if names and checkpoint.num_classes not in (None, len(names)):
        raise InputError(
            f"{checkpoint.path} has {checkpoint.num_classes} classes (in "
            f"roi_heads.box_predictor.cls_score), but {len(names)} class names were given."
        )
    if names and "MODEL.ROI_HEADS.NUM_CLASSES" not in overrides(opts):
        cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(names)
    model = build_model(cfg).eval()
    load_for_inference(model, checkpoint)
    return Loaded(cfg, model, names or [str(i) for i in range(cfg.MODEL.ROI_HEADS.NUM_CLASSES)])
