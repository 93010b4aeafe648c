"""The keywords of the commands' functions that stand for config keys."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

from .merging import as_opts

AnyPath = str | PathLike[str]
Opts = Sequence[Any] | Mapping[str, Any]

KEYS = {
    "data": "DATASETS.ROOT",
    "format": "DATASETS.FORMAT",
    "output": "OUTPUT_DIR",
    "seed": "SEED",
    "masks": "MODEL.MASK_ON",
}


def overrides(opts: Opts, **keywords: object) -> list[Any]:
    """KEY VALUE pairs: those for the keywords that are not None, and then `opts`, which win."""
    given = {KEYS[name]: str(value) for name, value in keywords.items() if value is not None}
    return [*as_opts(given), *(as_opts(opts) if isinstance(opts, Mapping) else opts)]
