"""From settings to a model that is ready for inference."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN, build_model
from torch import nn
from torch.overrides import TorchFunctionMode

from ..errors import InputError
from ..modeling.guard import check_built
from ..name_lists import Names, listed
from .format import Checkpoint
from .settings import Settings
from .weights import load_for_inference

logger = logging.getLogger(__name__)

REFINER = "MODEL.REFINER.ENABLED"
RANDOM_FILLS = {"uniform_", "normal_", "kaiming_uniform_", "erfinv_"}  # the last for trunc_normal_
LARGE = 2**14  # weights in a parameter, from which drawing them takes time


class Loaded(NamedTuple):
    cfg: CfgNode
    model: GeneralizedRCNN
    class_names: list[str]


def load_model(settings: Settings, class_names: Names | None = None) -> Loaded:
    """Build the model and load its checkpoint. Class names, given or stored, set NUM_CLASSES."""
    cfg, checkpoint = settings.cfg, settings.checkpoint
    if checkpoint is None:
        raise InputError(
            "The config names no checkpoint, so every layer is random: pass --weights."
        )
    names = listed(class_names) or listed(checkpoint.class_names)
    if names and checkpoint.num_classes not in (None, len(names)):
        raise InputError(
            f"{checkpoint.path} has {checkpoint.num_classes} classes (in its cls_score layer), "
            f"but {len(names)} class names were given."
        )
    if names:
        settings.fit("MODEL.ROI_HEADS.NUM_CLASSES", len(names))
    if any(".contrast." in key for key in checkpoint.weights):  # a file may be older than they are
        settings.fit("MODEL.RELATION.CONTRAST", True)
    refined = checkpoint.weights.get("roi_heads.refiner.fitted")
    if refined and not cfg.MODEL.REFINER.ENABLED and REFINER not in settings.overrides:
        logger.warning("%s has a refiner, which needs %s True.", checkpoint.path, REFINER)
    model = _build_for(checkpoint, cfg).eval()
    check_built(cfg, model)
    load_for_inference(model, checkpoint)
    return Loaded(cfg, model, names or [str(i) for i in range(cfg.MODEL.ROI_HEADS.NUM_CLASSES)])


def _build_for(checkpoint: Checkpoint, cfg: CfgNode) -> GeneralizedRCNN:
    """The model, with no time spent on random weights if the checkpoint will replace them all."""
    if checkpoint.config is not None:  # a stock one lacks the project's parts
        with _ZerosForRandom():
            model = build_model(cfg)
        if all(name in checkpoint.weights for name, p in model.named_parameters() if _is_large(p)):
            return model
    return build_model(cfg)


class _ZerosForRandom(TorchFunctionMode):
    """Within the context, and on its thread, large parameters start as zeros."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        target = args[0] if args else keywords.get("tensor")
        if getattr(function, "__name__", None) in RANDOM_FILLS and _is_large(target):
            target.detach().zero_()
            return target
        return function(*args, **keywords)


def _is_large(value: object) -> bool:
    return isinstance(value, nn.Parameter) and value.numel() >= LARGE
