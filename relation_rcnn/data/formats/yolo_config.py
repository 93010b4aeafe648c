"""Reads what describes a YOLO dataset: its data.yaml, or a list of class names."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from ...errors import InputError
from ..limits import MAX_CLASSES, MAX_KEYPOINTS, MAX_YAML_ALIASES, MAX_YAML_BYTES, enforce
from ..parsing import class_name, integer, read_bytes, read_lines, read_text
from ..splits import is_split, split_in
from .tree import Tree, fold, parts, stem, suffix
from .yolo_lines import Columns

YAML_SUFFIXES = (".yaml", ".yml")
NAME_LISTS = ("classes.txt", "labels.txt", "obj.names", "classes.names", "_darknet.labels")


@dataclass
class Config:
    file: str = ""
    names: dict[int, str] = field(default_factory=dict)
    splits: dict[str, list[str]] = field(default_factory=dict)  # paths, as they are written
    base: str = ""
    columns: Columns | None = None  # where kpt_shape states them
    keypoint_names: list[str] = field(default_factory=list)
    flip_indices: list[int] = field(default_factory=list)


class _Loader(yaml.BaseLoader):
    """Keeps scalars as text, so that a class named "no" stays one, and counts aliases."""

    aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.aliases += self.check_event(yaml.AliasEvent)
        enforce(self.aliases, MAX_YAML_ALIASES, "YAML aliases")
        return super().compose_node(parent, index)


def find_config(tree: Tree) -> list[str]:
    """The shallowest YAML files that describe a dataset, or else a list of names."""
    found = [path for path in tree.with_suffix(*YAML_SUFFIXES) if _describes_dataset(path)]
    depth = min((path.count(os.sep) for path in found), default=0)
    found = [path for path in found if path.count(os.sep) == depth]
    lists = (_name_list(tree, folder) for folder in tree.folders)
    preferred = [path for path in found if fold(stem(path)) == "data"]
    return preferred or found or [path for path in lists if path][:1]


def _describes_dataset(path: str) -> bool:
    if fold(stem(path)) in ("data", "dataset"):
        return True
    try:
        return re.search(rb"\bnames\W*:", read_bytes(path, MAX_YAML_BYTES)) is not None
    except InputError:
        return False


def read_config(path: str) -> Config:
    if suffix(path) not in YAML_SUFFIXES:
        return Config(path, _names([line for _, line in read_lines(path)]))
    text = read_text(path, MAX_YAML_BYTES).expandtabs(2)  # YAML itself forbids tabs
    try:
        document = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"not valid YAML ({' '.join(str(error).split())})") from None
    if not isinstance(document, dict) or not (document.get("names") or document.get("nc")):
        raise InputError('it has no "names", the list of classes')
    count = integer(document["nc"], '"nc"') if document.get("nc") else None
    enforce(count or 0, MAX_CLASSES, "classes")
    config = Config(path, _names(document.get("names") or list(range(count or 0))))
    if count not in (None, len(config.names)):
        raise InputError(f'"nc" is {count}, but "names" has {len(config.names)} classes')
    config.base = "".join(_paths(document, "path")[:1])
    config.splits = {key: _paths(document, key) for key in document if is_split(key)}
    if shape := document.get("kpt_shape"):
        sizes = [integer(size, '"kpt_shape"') for size in shape] if isinstance(shape, list) else []
        if len(sizes) != 2 or sizes[0] < 1 or sizes[1] not in (2, 3):
            raise InputError('"kpt_shape" should be [keypoints, 2] or [keypoints, 3]')
        enforce(sizes[0], MAX_KEYPOINTS, "keypoints")
        config.columns = Columns(keypoints=sizes[0], keypoint_values=sizes[1])
        config.keypoint_names = _keypoint_names(document.get("kpt_names"), sizes[0])
        config.flip_indices = _flip_indices(document.get("flip_idx"), sizes[0])
    return config


def _keypoint_names(stated: Any, count: int) -> list[str]:
    """kpt_names has a list for each class. A model has one, so lists that differ name nothing."""
    if not stated:
        return []
    found = set()
    for names in stated.values() if isinstance(stated, dict) else [stated]:
        if not isinstance(names, list) or len(names) != count:
            raise InputError(f'"kpt_names" should list the {count} keypoints of "kpt_shape"')
        found.add(tuple(map(class_name, names)))
    first, *others = found
    return [] if others or len(set(first)) < count else list(first)


def _flip_indices(stated: Any, count: int) -> list[int]:
    if not stated:
        return []
    indices = [integer(index, '"flip_idx"') for index in stated] if isinstance(stated, list) else []
    places = list(range(count))
    if sorted(indices) != places or [indices[index] for index in indices] != places:
        raise InputError(f'"flip_idx" should swap the {count} keypoints of "kpt_shape" in pairs')
    return indices


def names_in(tree: Tree, folder: str, config: Config) -> Config:
    """What names the classes of a folder's label files. LabelImg keeps a list in each folder."""
    if suffix(config.file) in YAML_SUFFIXES:
        if path := _name_list(tree, folder):
            own, stated = read_config(path).names, config.names
            known = set(stated.values())
            if any(name in known and stated.get(key, name) != name for key, name in own.items()):
                raise InputError(f"{path} and {config.file} give one class different numbers")
        return config
    names = tree.relative(folder)
    above = [os.path.join(tree.root, *names[:depth]) for depth in range(len(names), -1, -1)]
    path = next(filter(None, (_name_list(tree, place) for place in above)), config.file)
    return config if path == config.file else read_config(path)


def _name_list(tree: Tree, folder: str) -> str | None:
    return next(filter(None, (tree.find(folder, [name]) for name in NAME_LISTS)), None)


def _names(names: Any) -> dict[int, str]:
    if not isinstance(names, list | dict):
        raise InputError('"names" should be a list, or a mapping from ids to names')
    enforce(len(names), MAX_CLASSES, "classes")
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return dict(sorted((integer(key, "a class id"), class_name(name)) for key, name in pairs))


def _paths(document: dict[str, Any], key: str) -> list[str]:
    value = document.get(key, [])
    paths = value if isinstance(value, list) else [value]
    if not all(isinstance(path, str) for path in paths):
        raise InputError(f'"{key}" should be a path or a list of paths')
    return [path for path in paths if path.lower() not in ("", "~", "null", "none")]


def resolve(tree: Tree, config: Config, written: str) -> str | None:
    """The folder or list of images that a split's entry means."""
    here = os.path.dirname(config.file)
    base = os.path.normpath(os.path.join(here, config.base.replace("\\", "/")))
    names = parts(written)
    if os.path.isabs(written) and os.path.exists(written):
        return os.path.normpath(written)
    # Roboflow writes ../train/images for a folder that is beside data.yaml.
    inside = [name for name in names if name != ".."]
    exact = tree.find(base, inside) or tree.find(here, inside) or tree.find(base, names)
    # A stale prefix may be dropped, but never the part that names the split.
    keep = next((count for count in range(1, len(names) + 1) if split_in(names[-count:])), 1)
    return exact or tree.locate(here, written, keep)
