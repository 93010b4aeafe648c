"""One row of the table, in one column."""

from collections.abc import Callable
from typing import NamedTuple

from ..timing import Cost, race


class Comparison(NamedTuple):
    title: str
    baseline_ms: float
    ours_ms: float
    baseline_mb: float
    ours_mb: float  # only what PyTorch allocates, so nearly 0 for ONNX Runtime or a subprocess


def compared(title: str, baseline: Cost, ours: Cost, *, per: int = 1) -> Comparison:
    return Comparison(title, baseline.ms / per, ours.ms / per, baseline.mb, ours.mb)


def raced(
    title: str,
    baseline: Callable[[], object],
    ours: Callable[[], object],
    *,
    rounds: int = 5,
    per: int = 1,
    pause: float = 0.0,
) -> Comparison:
    """Two at a time, since more models would push each other's kernels out of oneDNN's cache."""
    costs = race({"baseline": baseline, "ours": ours}, rounds, pause)
    return compared(title, *costs.values(), per=per)
