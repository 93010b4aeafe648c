"""Building one config from a file, a checkpoint and command-line overrides."""

import difflib
from collections.abc import Iterator, Sequence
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
from .crowding import make_room_for_crowds

TINY = str(CONFIGS / "relation_tiny.yaml")
FPN = str(CONFIGS / "relation_fpn.yaml")


def default_config() -> CfgNode:
    cfg = get_cfg()
    add_relation_config(cfg)
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    return cfg


def is_exported(weights: str | None) -> bool:
    return (weights or "").lower().endswith(".onnx")


def typed_config(config_file: str | None, opts: Sequence[Any]) -> CfgNode:
    """Only what the user wrote, before any checkpoint has its say."""
    cfg = default_config()
    if config_file:
        merge_file(cfg, config_file)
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
    if "DATASETS.ROOT" in overrides(opts):  # --data takes the place of the file's datasets
        cfg.DATASETS.TRAIN = cfg.DATASETS.TEST = ()
    merge_overrides(cfg, opts)
    cfg.MODEL.WEIGHTS = weights or ""
    _check(cfg)
    make_room_for_crowds(cfg, overrides(opts))
    return cfg, checkpoint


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
    defaults = _keys(default_config())
    for key, value in _keys(cfg).items():
        if value is None and defaults[key] is not None:
            raise InputError(f"The config gives {key} no value.")
    try:
        device = torch.device(cfg.MODEL.DEVICE)
    except RuntimeError:
        raise InputError(f"MODEL.DEVICE is {cfg.MODEL.DEVICE!r}; use cpu or cuda.") from None
    if device.type == "cuda" and not torch.cuda.is_available():
        raise InputError("MODEL.DEVICE is cuda, but PyTorch finds no GPU. Set MODEL.DEVICE cpu.")
    if cfg.MODEL.LOAD_PROPOSALS:
        raise InputError("MODEL.LOAD_PROPOSALS works only with Detectron2's own DefaultTrainer.")
