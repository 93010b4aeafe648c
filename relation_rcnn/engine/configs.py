"""Building one config from a file, a checkpoint and command-line overrides."""

import difflib
import logging
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import yaml
from detectron2.config import CfgNode, get_cfg

from ..config import add_relation_config
from ..errors import InputError
from ..paths import CONFIGS
from .checkpoints import Checkpoint, read_checkpoint

logger = logging.getLogger(__name__)

STOCK_DETECTIONS = 100
TINY = str(CONFIGS / "relation_tiny.yaml")
FPN = str(CONFIGS / "relation_fpn.yaml")


def default_config() -> CfgNode:
    cfg = get_cfg()
    add_relation_config(cfg)
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    return cfg


def is_exported(weights: str | None) -> bool:
    return (weights or "").lower().endswith(".onnx")


def exported_config(weights: str, config_file: str | None, opts: Sequence[Any]) -> CfgNode:
    """An exported model is fixed, so its config can only name data and an output folder."""
    fixed = [key for key in overrides(opts) if not key.startswith(("DATASETS.", "OUTPUT_DIR"))]
    if config_file or fixed:
        setting = config_file or fixed[0]
        raise InputError(f"{setting} cannot change {weights}: pass it to `export` instead.")
    cfg = default_config()
    merge_overrides(cfg, opts)
    return cfg


def load_config(
    config_file: str | None = None, weights: str | None = None, opts: Sequence[Any] = ()
) -> tuple[CfgNode, Checkpoint | None]:
    """The config, and the checkpoint that it names.

    With no config file, the checkpoint's own config is used, or relation_fpn.yaml if it has none.
    With neither, the bundled model is.
    """
    cfg = default_config()
    weights = weights or overrides(opts).get("MODEL.WEIGHTS")
    if config_file or not weights:
        merge_file(cfg, config_file or TINY)
        weights = cfg.MODEL.WEIGHTS if weights is None else weights
    if is_exported(weights):
        raise InputError(f"{weights} is an exported model; this needs a PyTorch checkpoint.")
    merge_overrides(cfg.clone(), opts)  # a typo should not wait for a download
    checkpoint = read_checkpoint(weights) if weights else None
    if checkpoint and not config_file and not cfg.MODEL.WEIGHTS:
        if checkpoint.config is None:
            merge_file(cfg, FPN)
        else:
            merge_stored(
                cfg, checkpoint, ("MODEL", "INPUT", "TEST", "SOLVER", "DATALOADER", "SEED")
            )
            cfg.TEST.EVAL_PERIOD = 0  # it was fitted to that run's length
    if checkpoint:
        merge_overrides(cfg, as_opts(checkpoint.requires))
    merge_overrides(cfg, opts)
    cfg.MODEL.WEIGHTS = weights
    _check(cfg)
    make_room_for_crowds(cfg, overrides(opts))
    return cfg, checkpoint


def make_room_for_crowds(cfg: CfgNode, explicit: Collection[str], most_objects: int = 0) -> None:
    """Raise the limits that would cut a crowd short, but for those in `explicit`."""

    def raise_to(key: str, value: int) -> None:
        if key not in explicit and _keys(cfg)[key] < value:
            cfg.merge_from_list([key, value])
            logger.info("Raised %s to %d, to make room for crowded images.", key, value)

    if most_objects > STOCK_DETECTIONS and cfg.TEST.DETECTIONS_PER_IMAGE >= 0:
        raise_to("TEST.DETECTIONS_PER_IMAGE", math.ceil(1.2 * most_objects / 100) * 100)
    if cfg.TEST.DETECTIONS_PER_IMAGE > STOCK_DETECTIONS:
        for mode in ("TEST", "TRAIN"):
            raise_to(f"MODEL.RPN.POST_NMS_TOPK_{mode}", 3 * cfg.TEST.DETECTIONS_PER_IMAGE)
            raise_to(f"MODEL.RPN.PRE_NMS_TOPK_{mode}", 6 * cfg.TEST.DETECTIONS_PER_IMAGE)


def merge_file(cfg: CfgNode, name: str) -> None:
    """Merge a YAML file. The packaged ones are found by name, such as `relation_fpn.yaml`."""
    packaged = CONFIGS / name.removeprefix("configs/")
    path = next((path for path in (Path(name), packaged) if path.is_file()), None)
    if path is None:
        raise InputError(f"The config file {name} does not exist.")
    if path.suffix == ".py":
        raise InputError(f"{name} is a LazyConfig, which only train_net.py runs.")
    with _explained(cfg, name):
        cfg.merge_from_file(str(path), allow_unsafe=False)


def merge_stored(cfg: CfgNode, checkpoint: Checkpoint, sections: Sequence[str]) -> None:
    """Merge these top-level keys of a checkpoint's config. The device is always this machine's."""
    with _explained(cfg, f"the config in {checkpoint.path}"):
        stored = CfgNode({k: v for k, v in (checkpoint.config or {}).items() if k in sections})
        for key in ("DEVICE", "WEIGHTS"):
            stored.get("MODEL", {}).pop(key, None)
        cfg.merge_from_other_cfg(stored)


def overrides(opts: Sequence[Any]) -> dict[str, Any]:
    if len(opts) % 2:
        words = " ".join(map(str, opts))
        raise InputError(f"Overrides are KEY VALUE pairs, but a value is missing in: {words}")
    return dict(zip(opts[::2], opts[1::2]))


def as_opts(settings: dict[str, Any]) -> list[Any]:
    return [word for pair in settings.items() for word in pair]


def merge_overrides(cfg: CfgNode, opts: Sequence[Any]) -> None:
    for key, value in overrides(opts).items():
        with _explained(cfg, "the overrides"):
            if key not in _keys(cfg):
                raise KeyError(f"Non-existent config key: {key}")
            current = _keys(cfg)[key]
            if isinstance(current, str):  # so that a folder named 2027 stays text
                value = value if value in ('""', "''") else repr(str(value))
            elif isinstance(current, float) and str(value).lstrip("-").isdigit():
                value = float(value)
            cfg.merge_from_list([key, value])


def _keys(node: CfgNode, prefix: str = "") -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for key, value in node.items():
        is_node = isinstance(value, CfgNode)
        keys |= _keys(value, f"{prefix}{key}.") if is_node else {prefix + key: value}
    return keys


@contextmanager
def _explained(cfg: CfgNode, source: str) -> Iterator[None]:
    """Turn the config libraries' errors into one that names the key and where it came from."""
    try:
        yield
    except KeyError as error:
        key = str(error.args[0]).rpartition(" ")[2]
        close = difflib.get_close_matches(key.upper(), _keys(cfg), n=1)
        hint = f" Did you mean {close[0]}?" if close else ""
        raise InputError(f"Unknown config key {key} in {source}.{hint}") from None
    except (
        ValueError,
        TypeError,
        AttributeError,
        AssertionError,
        OSError,
        yaml.YAMLError,
    ) as error:
        comma = "<class 'tuple'> vs. <class" in str(error)
        hint = '\nA tuple of one item needs a comma, as in ("val",).' if comma else ""
        raise InputError(f"Cannot use {source}: {error}{hint}") from None
    except RecursionError:
        raise InputError(f"Cannot use {source}: its _BASE_ files refer to each other.") from None


def _check(cfg: CfgNode) -> None:
    try:
        device = torch.device(cfg.MODEL.DEVICE)
    except RuntimeError:
        raise InputError(f"MODEL.DEVICE is {cfg.MODEL.DEVICE!r}; use cpu or cuda.") from None
    if device.type == "cuda" and not torch.cuda.is_available():
        raise InputError("MODEL.DEVICE is cuda, but PyTorch finds no GPU. Set MODEL.DEVICE cpu.")
    if cfg.MODEL.LOAD_PROPOSALS:
        raise InputError("MODEL.LOAD_PROPOSALS works only with Detectron2's own DefaultTrainer.")
