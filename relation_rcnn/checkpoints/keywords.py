"""The keywords of the commands' functions that stand for config keys."""

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import Any

AnyPath = str | PathLike[str]
Opts = Sequence[Any] | Mapping[str, Any]

KEYS = {
    "data": "DATASETS.ROOT",
    "format": "DATASETS.FORMAT",
    "output": "OUTPUT_DIR",
    "seed": "SEED",
    "masks": "MODEL.MASK_ON",
}


def is_exported(weights: AnyPath | None) -> bool:
    return fspath(weights or "").lower().endswith(".onnx")


def as_opts(settings: Mapping[str, Any]) -> list[Any]:
    """A dictionary as KEY VALUE pairs."""
    return [word for pair in settings.items() for word in pair]


def overrides(opts: Opts, **keywords: object) -> list[Any]:
    """KEY VALUE pairs: those for the keywords that are not None, and then `opts`, which win."""
    given = {KEYS[name]: str(value) for name, value in keywords.items() if value is not None}
    return [*as_opts(given), *(as_opts(opts) if isinstance(opts, Mapping) else opts)]
