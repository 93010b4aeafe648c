"""Merging a file, a stored config or overrides into a config, with errors that name the key."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from ..errors import InputError
from ..paths import CONFIGS
from .format import Checkpoint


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


def parse_overrides(opts: Sequence[Any]) -> dict[str, Any]:
    """KEY VALUE pairs as a dictionary."""
    if len(opts) % 2:
        words = " ".join(map(str, opts))
        raise InputError(f"Overrides are KEY VALUE pairs, but a value is missing in: {words}")
    return dict(zip(opts[::2], opts[1::2]))


def as_opts(settings: Mapping[str, Any]) -> list[Any]:
    """A dictionary as KEY VALUE pairs."""
    return [word for pair in settings.items() for word in pair]


def merge_values(cfg: CfgNode, values: Mapping[str, Any]) -> None:
    """Set dotted keys to values, which may be text as it is typed on a command line."""
    for key, value in values.items():
        with _explained(cfg, "the overrides"):
            if key not in flatten(cfg):
                raise KeyError(f"Non-existent config key: {key}")
            current = flatten(cfg)[key]
            if isinstance(current, str):  # so that a folder named 2027 stays text
                value = value if value in ('""', "''") else repr(str(value))
            elif isinstance(current, float) and str(value).lstrip("-").isdigit():
                value = float(value)
            cfg.merge_from_list([key, value])


def flatten(node: CfgNode, prefix: str = "") -> dict[str, Any]:
    """The values of a config by dotted key."""
    keys: dict[str, Any] = {}
    for key, value in node.items():
        is_node = isinstance(value, CfgNode)
        keys |= flatten(value, f"{prefix}{key}.") if is_node else {prefix + key: value}
    return keys


@contextmanager
def _explained(cfg: CfgNode, source: str) -> Iterator[None]:
    """Turn the config libraries' errors into one that names the key and where it came from."""
    try:
        yield
    except KeyError as error:
        key = str(error.args[0]).rpartition(" ")[2]
        close = difflib.get_close_matches(key.upper(), flatten(cfg), n=1)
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
