"""Keys that the defaults lack: a typo, the user's own, or those of another build of Detectron2."""

import difflib
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from detectron2.config import CfgNode, get_cfg

# The keys that upstream Detectron2 has and conda-forge's 0.6 lacks, each with upstream's default,
# which is what 0.6 does.
UPSTREAM_KEYS: dict[str, Any] = {
    "DATALOADER.REPEAT_SQRT": True,
    "FLOAT32_PRECISION": "",
    "MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER": 0.5,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES": 50,
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": False,
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": False,
    "SOLVER.BASE_LR_END": 0.0,
    "SOLVER.NUM_DECAYS": 3,
    "SOLVER.RESCALE_INTERVAL": False,
}
DUMPED_SHARE = 0.75  # of Detectron2's keys. Its older releases had fewer; no one writes so many.


def flatten(node: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The values of a config by dotted key."""
    keys: dict[str, Any] = {}
    for key, value in node.items():
        name = f"{prefix}{key}"
        keys |= flatten(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return keys


def new_keys(cfg: CfgNode, config: CfgNode, prefix: str = "") -> Iterator[str]:
    """The keys and whole sections of `config` that are neither in `cfg` nor upstream's."""
    for name, value in config.items():
        key = f"{prefix}{name}"
        if name not in cfg and not cfg.is_new_allowed() and key not in UPSTREAM_KEYS:
            yield key
        elif isinstance(value, CfgNode) and isinstance(cfg.get(name), CfgNode):
            yield from new_keys(cfg[name], value, f"{key}.")


def is_dumped(keys: Collection[str]) -> bool:
    """Whether a program wrote out the config with these keys, so that each was once defined."""
    stock = flatten(get_cfg()).keys()
    return len(stock & keys) >= DUMPED_SHARE * len(stock)


def meant_key(key: str, known: Collection[str], given: Collection[str] = ()) -> str | None:
    """The known key or section that `key` misspells, if it is too like one to be the user's own.

    That is a name one slip from another, or a name like one of Detectron2's that a dump lacks.

    Args:
        known: the keys of the defaults.
        given: the keys of the config that holds `key`.
    """
    *parents, name = key.split(".")
    prefix = "".join(f"{parent}." for parent in parents)

    def names_in(keys: Collection[str]) -> set[str]:
        return {k.removeprefix(prefix).split(".")[0] for k in keys if k.startswith(prefix)}

    close = [other for other in sorted(names_in(known)) if _one_slip_apart(name.upper(), other)]
    if given and is_dumped(given):
        stock = flatten(get_cfg()).keys() - UPSTREAM_KEYS.keys()
        lacking = names_in(stock) - names_in(given)
        close += difflib.get_close_matches(name.upper(), lacking, 1, cutoff=0.8)
    return prefix + close[0] if close else None


def _one_slip_apart(a: str, b: str) -> bool:
    """By a letter that is added, dropped, changed or swapped. RES4 and RES5 are two names."""
    if a == b:
        return True
    start = len(os.path.commonprefix([a, b]))
    end = len(os.path.commonprefix([a[start:][::-1], b[start:][::-1]]))
    x, y = a[start : len(a) - end], b[start : len(b) - end]
    slip = max(len(x), len(y)) == 1 or (len(x) == 2 and x == y[::-1])
    return slip and len(b) > 3 and not any(letter.isdigit() for letter in x + y)
