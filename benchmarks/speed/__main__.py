"""Ours against each baseline, timed in turns: python -m benchmarks.speed [--data DIR] [PART...]

On a CPU with AVX-512, a second process is held to AVX2, and gives the table a second column.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from relation_rcnn.cli.tuning import tune_process

from ..avx2 import held_to_avx2
from ..timing import hardware, header, row
from .column import PARTS
from .comparison import Comparison
from .models import prepare


def measure(words: list[str], environment: dict[str, str]) -> dict[str, Comparison]:
    command = sys.executable, "-m", f"{__package__}.column", *words
    lines = subprocess.check_output(command, env=os.environ | environment, text=True).splitlines()
    return {each.title: each for each in (Comparison(*json.loads(line)) for line in lines)}


def cells(found: Comparison | None) -> tuple[str, str]:
    if found is None:
        return "", ""
    ratio = found.baseline_ms / found.ours_ms
    return f"{found.baseline_ms:.1f}, {found.ours_ms:.1f}", f"**{ratio:.2f}x**"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"{', '.join(PARTS)}; default: all")
    parser.add_argument("--data", type=Path, help="a dataset; default: generated images, no int8")
    parser.add_argument("--r50-weights", help="from benchmarks.r50; without them, no R50 rows")
    parser.add_argument("--output", type=Path, default=Path("output/speed"), help="keeps exports")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    tune_process()
    words = [str(prepare(args.output, args.data, args.r50_weights)), *(args.parts or PARTS)]
    columns = {"": measure(words, {})}
    if environment := held_to_avx2(args.output):
        columns["AVX2: "] = measure(words, environment)
    print(hardware())
    titles = (f"{name}{title}" for name in columns for title in ("Baseline, ours, ms", "Speed-up"))
    header("What", *titles, "Baseline, ours, MB")
    for title, first in columns[""].items():
        times = (cell for column in columns.values() for cell in cells(column.get(title)))
        memory = f"{first.baseline_mb:.0f}, {first.ours_mb:.0f}"
        row(title, *times, memory if first.ours_mb >= 1 else "")


if __name__ == "__main__":
    main()
