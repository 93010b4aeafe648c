"""One row of the table, in one column."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ..timing import Cost, race


class Comparison(NamedTuple):
    title: str
    baseline_ms: float
    ours_ms: float
    baseline_mb: float = math.nan
    ours_mb: float = math.nan  # NaN where PyTorch does not allocate the memory


def compared(title: str, baseline: Cost, ours: Cost, *, per: int = 1) -> Comparison:
    return Comparison(title, baseline.ms / per, ours.ms / per, baseline.mb, ours.mb or math.nan)


def raced(
    title: str,
    baseline: Callable[[], object],
    ours: Callable[[], object],
    *,
    rounds: int = 5,
    per: int = 1,
) -> Comparison:
    """Two at a time, since more models would push each other's kernels out of oneDNN's cache."""
    return compared(title, *race({"baseline": baseline, "ours": ours}, rounds).values(), per=per)
