"""The whole `predict` command on two photos, against the same command of version 0.1.0."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..timing import race
from .comparison import Comparison, compared
from .models import Model

ROOT = Path(__file__).parents[2]
FIRST_RELEASE = "9e34ad1"


def predict(tiny: Model, scratch: Path) -> Iterator[Comparison]:
    """It needs a clone with the project's history."""
    old = scratch / "0.1.0"
    old.mkdir()
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=old, check=True)

    def run(root: Path, *flags: str) -> None:
        words = "predict", ROOT / "demo/images", "--output", scratch / "output", *flags
        command = sys.executable, "-m", "relation_rcnn", *words
        subprocess.run(list(map(str, command)), cwd=root, check=True, capture_output=True)

    ways = {"old": partial(run, old), "a checkpoint": partial(run, ROOT)}
    if tiny.onnx:
        ways["an ONNX file"] = partial(run, ROOT, "--weights", tiny.onnx)
    costs = race(ways, 4)
    baseline = costs.pop("old")
    for way, cost in costs.items():
        yield compared(f"`predict` on two photos from {way}, against 0.1.0", baseline, cost)
