"""Merging a file, a stored config or overrides into a config, with errors that name the key."""

import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike, fspath
from pathlib import Path
from typing import Any, TypeAlias

import yaml
from detectron2.config import CfgNode, get_cfg
from detectron2.config.compat import guess_version

from ..errors import InputError
from ..outputs.console import some_of
from ..paths import CONFIGS
from .defaults import own_defaults
from .format import Checkpoint
from .unknown_keys import UPSTREAM_KEYS, flatten, is_dumped, meant_key, new_keys

ConfigSource: TypeAlias = str | PathLike[str] | CfgNode  # a YAML file, or a config in memory
# A checkpoint's data and output folder belong to its own run.
MODEL_SECTIONS = ("MODEL", "INPUT", "TEST", "SOLVER", "DATALOADER", "SEED")


def merge_config(cfg: CfgNode, source: ConfigSource) -> dict[str, Any]:
    """Merge a `CfgNode` or a YAML file. Packaged files are found by name, as `relation_fpn.yaml`.

    A key that `cfg` lacks is added if it comes from a `CfgNode` or a dump, and is no typo.

    Returns:
        By dotted key, the values that a program wrote: the `CfgNode`'s, or those of the dump that
        the file is or is based on.
    """
    name = "the CfgNode" if isinstance(source, CfgNode) else fspath(source)
    with _explained(cfg, name):
        if isinstance(source, CfgNode):
            config, dumped = source, flatten(source)
        else:
            config, dumped = _load_with_bases(path := _find(name))
            if (config.get("VERSION") or guess_version(config, path)) != cfg.VERSION:
                cfg.merge_from_file(path, allow_unsafe=False)  # which converts an old version
                return dumped
        _refuse_typos(cfg, config, dumped, name)
        cfg.merge_from_other_cfg(_prepared(cfg, config, dumped))
    return dumped


def merge_stored(cfg: CfgNode, checkpoint: Checkpoint, *, whole_run: bool = False) -> None:
    """Merge a checkpoint's config, with any keys of the user's. The device is this machine's.

    Its data and output folder are left out, unless `whole_run` is set.
    """
    stock, skipped = get_cfg(), {"MODEL.DEVICE", "MODEL.WEIGHTS"}
    if not whole_run:
        ours = flatten(own_defaults())
        skipped |= {key for key in ours if key.split(".")[0] not in MODEL_SECTIONS}
    with _explained(cfg, f"the config in {checkpoint.path}"):
        # What it does not store had Detectron2's default, which the user's modules may change.
        for config in (stock, CfgNode(checkpoint.config)):
            cfg.merge_from_other_cfg(_prepared(cfg, config, flatten(config), skipped))


def parse_overrides(opts: Sequence[Any]) -> dict[str, Any]:
    """KEY VALUE pairs as a dictionary, with each path as text."""
    if len(opts) % 2:
        words = " ".join(map(str, opts))
        raise InputError(f"Overrides are KEY VALUE pairs, but a value is missing in: {words}")
    return {k: fspath(v) if isinstance(v, PathLike) else v for k, v in zip(opts[::2], opts[1::2])}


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


def _find(name: str) -> str:
    packaged = CONFIGS / name.removeprefix("configs/")
    path = next((path for path in (Path(name), packaged) if path.is_file()), None)
    if path is None:
        raise InputError(f"The config file {name} does not exist.")
    if path.suffix == ".py":
        raise InputError(f"{name} is a LazyConfig, which only train_net.py runs.")
    return str(path)


def _load_with_bases(path: str) -> tuple[CfgNode, dict[str, Any]]:
    """A file's config, and by dotted key that of the dump that it is or is based on, if any."""
    dumped: dict[str, Any] = {}

    class Reader(CfgNode):
        @classmethod
        def load_yaml_with_base(cls, filename: str, allow_unsafe: bool = False) -> Any:
            with cls._open_cfg(filename) as file:
                _check_layout(yaml.compose(file, yaml.SafeLoader), filename)
            loaded = super().load_yaml_with_base(filename)  # it calls this method for each base
            if not dumped and is_dumped(values := flatten(loaded)):
                dumped.update(values)
            return loaded

    return CfgNode(Reader.load_yaml_with_base(path)), dumped


def _check_layout(node: yaml.Node | None, path: str) -> None:
    """Refuse a file with no keys, or with a section twice, of which YAML would keep the last."""
    if not isinstance(node, yaml.MappingNode):
        raise InputError(f"The config file {path} is empty, or holds no keys.")
    sections = set()
    for name, value in node.value:
        if name.value in sections:
            raise InputError(
                f"{path} has a second {name.value} on line {name.start_mark.line + 1}, which "
                "would take the place of the first. Join the two."
            )
        if isinstance(value, yaml.MappingNode) and name.value != "<<":  # YAML's own merge key
            sections.add(name.value)
            _check_layout(value, path)


def _refuse_typos(cfg: CfgNode, config: CfgNode, dumped: Collection[str], source: str) -> None:
    known, given = flatten(cfg), flatten(config)
    for key in new_keys(cfg, config):
        if meant := meant_key(key, known, given):
            raise _unknown(key, source, meant)
        for inner in given:
            if f"{inner}.".startswith(f"{key}.") and inner not in dumped:
                raise KeyError(inner)


def _prepared(
    cfg: CfgNode,
    config: CfgNode,
    dumped: Collection[str],
    skipped: Collection[str] = (),
    prefix: str = "",
) -> CfgNode:
    """`config` in a form that merges into `cfg`, to which the keys that it lacks are added.

    Args:
        dumped: the keys whose values a program wrote. A script may assign what a file could not,
            such as a name in the place of a tuple of one.
        skipped: the keys to leave out.
    """
    prepared = CfgNode()
    for name, value in config.items():
        key = f"{prefix}{name}"
        if key in skipped:
            continue
        is_section = isinstance(value, dict)
        if cfg.get(name) is None:
            cfg[name] = CfgNode() if is_section else UPSTREAM_KEYS.get(key)
        current = cfg[name]
        if is_section and isinstance(current, CfgNode):
            value = _prepared(current, value, dumped, skipped, f"{key}.")
        elif isinstance(current, CfgNode):
            raise ValueError(f"{key} is a section, with the keys {some_of(list(current))}.")
        elif isinstance(current, float) and type(value) is int:
            value = float(value)
        elif key in dumped and isinstance(current, str | None) and isinstance(value, str):
            value = repr(value)  # or "2027" would be read as a number
        elif key in dumped and isinstance(current, tuple) and _is_one_item(value):
            value = (value,)
        prepared[name] = value
    return prepared


def _is_one_item(value: Any) -> bool:
    return type(value) is int or (isinstance(value, str) and not value.startswith(("(", "[")))


def _unknown(key: str, source: str, meant: str | None) -> InputError:
    if meant == key:
        return InputError(f"{source} has {key} as one name. In YAML, nest its parts.")
    hint = f" Did you mean {meant}?" if meant else ""
    return InputError(
        f"Unknown config key {key} in {source}.{hint} For a key of your own, name the module "
        "that has its add_*_config function with --import, or imports= in Python."
    )


@contextmanager
def _explained(cfg: CfgNode, source: str) -> Iterator[None]:
    """Turn the config libraries' errors into one that names the key and where it came from."""
    try:
        yield
    except KeyError as error:
        key = str(error.args[0]).rpartition(" ")[2]
        close = difflib.get_close_matches(key.upper(), flatten(cfg), n=1)
        raise _unknown(key, source, close[0] if close else None) from None
    except InputError:
        raise
    except yaml.constructor.ConstructorError as error:  # as for Detectron2's Base-RetinaNet.yaml
        raise InputError(
            f"Cannot use {source}: the value {str(error.problem_mark).strip()} is not plain YAML, "
            "and no code is run. Write the value out, or pass the config.yaml that your run dumped."
        ) from None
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
