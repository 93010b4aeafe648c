"""Whole commands with default settings, start-up included: python -m benchmarks.commands --data DIR

DIR is the dataset to train on. It takes 40 minutes on two cores with AVX2.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from .timing import hardware, header, row


def timed(title: str, *words: object, results: Path | None = None) -> None:
    start = time.perf_counter()
    command = [sys.executable, "-m", "relation_rcnn", *map(str, words)]
    subprocess.run(command, check=True, capture_output=True)
    seconds = time.perf_counter() - start
    ap = (
        f"{json.loads((results / 'results.json').read_text())['bbox']['AP']:.1f}" if results else ""
    )
    row(title, f"{seconds:.1f}", ap)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, default=Path("output/commands"))
    args = parser.parse_args()
    data, out = ("--data", args.data), args.output
    weights = "--weights", out / "train/model_final.pth"
    print(hardware())
    header("Command", "Seconds", "AP")
    timed("`check`", "check", *data, "--output", out / "check")
    timed("`train`", "train", *data, "--output", out / "train", results=out / "train")
    flags = *data, *weights, "--output", out / "eval"
    timed("`eval --split test`", "eval", *flags, "--split", "test", results=out / "eval")
    flags = *data, *weights, "--output", out / "upgrade"
    timed(
        "`upgrade`", "upgrade", *flags, "MODEL.POSTPROCESSOR.NAME", "NMS", results=out / "upgrade"
    )


if __name__ == "__main__":
    main()
