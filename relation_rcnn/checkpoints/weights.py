"""Putting a checkpoint's weights into a model, with no layer left random unnoticed."""

import logging
from collections.abc import Iterable, Iterator

import torch
from detectron2.checkpoint import DetectionCheckpointer
from torch import Tensor, nn

from ..data.formats.class_names import respelled
from ..errors import InputError
from ..layers import DuplicateRemoval, RelationModule
from ..layers.contrast import Contrast
from ..layers.nms.rivals import Rivals
from ..layers.proposal_filter import ProposalFilter
from ..modeling import BoxRefiner, PostProcessor
from .format import Checkpoint

logger = logging.getLogger(__name__)

# Parts that a config may leave out while the rest of the checkpoint still means the same.
OPTIONAL_PARTS = tuple(
    f"roi_heads.{name}."
    for name in ("proposal_filter", "refiner", "postprocessor", "mask_head", "keypoint_head")
)


def load_for_inference(
    model: nn.Module, checkpoint: Checkpoint, to_train: tuple[str, ...] = ()
) -> None:
    """Every layer must be loaded, but for a wholly absent part that works untrained.

    Layers under the prefixes `to_train` are exempt.
    """
    absent, misshapen, unused = (
        [key for key in keys if not key.startswith(to_train)]
        for keys in _load(model, checkpoint, checkpoint.weights)
    )
    unused = [
        key
        for key in unused
        if key.startswith(("backbone.", "roi_heads.")) and not key.startswith(OPTIONAL_PARTS)
    ]
    problems = [
        f"{what}: {_layers(keys)}"
        for what, keys in [
            ("Of another shape in the checkpoint", misshapen),
            ("Not in the checkpoint, so they would stay random", absent),
            ("In the checkpoint but not in the model", unused),
        ]
        if keys
    ]
    if not problems:
        return
    advice = "Pass the config file that it was trained with."
    if any("cls_score" in key for key in misshapen):
        advice = (
            f"It has {checkpoint.num_classes} classes: set MODEL.ROI_HEADS.NUM_CLASSES to that, "
            "and use the config that it was trained with."
        )
    raise InputError("\n  ".join([f"{checkpoint.path} does not fit the model.", *problems, advice]))


def load_for_training(
    model: nn.Module, checkpoint: Checkpoint, class_names: list[str] | None = None
) -> None:
    """Load what fits. The rows of classes that the checkpoint shares by name are kept."""
    weights = checkpoint.weights
    if class_names and checkpoint.class_names and checkpoint.class_names != class_names:
        weights = weights | _shared_rows(model.state_dict(), checkpoint, class_names)
    absent, misshapen, _ = _load(model, checkpoint, weights)
    trunk = [key for key in absent + misshapen if key.startswith("backbone.bottom_up.")]
    if len(trunk) * 2 > sum(key.startswith("backbone.bottom_up.") for key in model.state_dict()):
        raise InputError(
            f"{checkpoint.path} is for another backbone: it does not fit {_layers(trunk)}. "
            'Pass weights that match, or set MODEL.WEIGHTS to "" to start without a checkpoint.'
        )
    if absent or misshapen:
        logger.info("New layers, not from %s: %s", checkpoint.path, _layers(absent + misshapen))


def _load(
    model: nn.Module, checkpoint: Checkpoint, weights: dict[str, Tensor]
) -> tuple[list[str], list[str], list[str]]:
    """The keys that are absent from the checkpoint, of another shape there, and unused."""
    content = checkpoint.extra | {"model": dict(weights)}
    try:
        outcome = DetectionCheckpointer(model)._load_model(content)
    except ValueError as error:  # matching by the ends of names found two layers for one weight
        raise InputError(f"{checkpoint.path} does not fit the model. {error}") from None
    misshapen = [key for key, *_ in outcome.incorrect_shapes]
    absent = [key for key in outcome.missing_keys if key not in misshapen]
    for prefix in _safe_parts(model):
        if not any(key.startswith(prefix) for key in weights):
            absent = [key for key in absent if not key.startswith(prefix)]
    return absent, misshapen, outcome.unexpected_keys


def _safe_parts(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The key prefixes of the parts that work untrained."""
    if isinstance(module, PostProcessor) and not module.starts_safely:
        return
    fitted_later = ProposalFilter | BoxRefiner | Rivals
    if isinstance(module, RelationModule | Contrast | PostProcessor | fitted_later):
        yield prefix
    for name, child in module.named_children():
        if not (isinstance(module, DuplicateRemoval) and name == "relation"):  # it starts at random
            yield from _safe_parts(child, f"{prefix}{name}.")


def _shared_rows(
    fresh: dict[str, Tensor], checkpoint: Checkpoint, class_names: list[str]
) -> dict[str, Tensor]:
    old_names = respelled(checkpoint.class_names or [], class_names)
    pairs = [(i, old_names.index(name)) for i, name in enumerate(class_names) if name in old_names]
    logger.info(
        "Classes kept from %s: %s. New classes: %s.",
        checkpoint.path,
        ", ".join(class_names[i] for i, _ in pairs) or "none",
        ", ".join(name for name in class_names if name not in old_names) or "none",
    )
    rows = {}
    for key, old in checkpoint.weights.items():
        if ".cls_score." in key:  # the background's row means something only beside kept ones
            group, extra = 1, 1
        elif ".bbox_pred." in key:
            group, extra = 4, 0
        elif "mask_head.predictor." in key:
            group, extra = 1, 0
        else:
            continue
        new = fresh.get(key, torch.empty(0))
        sizes = [(len(names) + extra) * group for names in (old_names, class_names)]
        if [len(old), len(new)] != sizes or old.shape[1:] != new.shape[1:]:
            continue  # class-agnostic, or another head
        rows[key] = new.cpu().clone()
        background = [(-1, -1)] if extra and pairs else []
        for new_row, old_row in pairs + background:
            rows[key].unflatten(0, (-1, group))[new_row] = old.unflatten(0, (-1, group))[old_row]
    return rows


def _layers(keys: Iterable[str], most: int = 12) -> str:
    layers = list(dict.fromkeys(key.rpartition(".")[0] or key for key in keys))
    more = f" and {len(layers) - most} more" if len(layers) > most else ""
    return ", ".join(layers[:most]) + more
