"""Each back end's AP, and its agreement with float32: python -m benchmarks.back_ends --data DIR

The bundled model, and an R50-FPN if one is given, are scored on voc5's test images. It resumes.
"""

import argparse
import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from relation_rcnn.cli.tuning import tune_process
from relation_rcnn.paths import BUNDLED_MODEL
from relation_rcnn.speed import choose_precision

from .avx2 import held_to_avx2
from .detectors import Detectors
from .subjects import config, exported
from .timing import header, row

CONFIDENT, SCORE_GAP, PLACE_GAP = 0.5, 0.05, 0.03  # the last is a share of the box's side
FLOAT32 = "MODEL.PRECISION", "float32"


def scored(output: Path, data: Path, words: tuple[object, ...], **environment: str) -> Path:
    """The folder of a run of `eval`, which is skipped if it has finished before."""
    if not (output / "results.json").exists():
        flags = "--data", data, "--split", "test", "--confidence-threshold", CONFIDENT
        command = sys.executable, "-m", "relation_rcnn", "eval", *flags, "--output", output
        everything = list(map(str, (*command, "--weights", *words)))
        subprocess.run(everything, check=True, stdout=sys.stderr, env=os.environ | environment)
    return output


def agreement(reference: Path, other: Path) -> float:
    """The share of the reference's confident detections that the other run has too."""
    expected, found = (
        json.loads((run / "coco_instances_results.json").read_text()) for run in (reference, other)
    )
    rivals = defaultdict(list)
    for each in found:
        rivals[each["image_id"], each["category_id"]].append(each)
    confident = [each for each in expected if each["score"] > CONFIDENT]
    twinned = sum(
        any(are_twins(each, rival) for rival in rivals[each["image_id"], each["category_id"]])
        for each in confident
    )
    return twinned / len(confident)


def are_twins(a: dict[str, Any], b: dict[str, Any]) -> bool:
    corners = [np.reshape(each["bbox"], (2, 2)).cumsum(axis=0) for each in (a, b)]
    near = abs(corners[0] - corners[1]) <= PLACE_GAP * np.array(a["bbox"][2:])
    return abs(a["score"] - b["score"]) <= SCORE_GAP and bool(near.all())


def runs_of(weights: str, data: Path, folder: Path) -> dict[str, Path]:
    folder.mkdir(parents=True, exist_ok=True)
    onnx, int8 = exported(weights, folder / "f.onnx"), exported(weights, folder / "i.onnx", data)
    unfiltered = "MODEL.ROI_HEADS.FILTER_PROPOSALS", False
    ways = {
        "float32": (weights, *FLOAT32),
        "float32, with no proposal filter": (weights, *FLOAT32, *unfiltered),
        "bfloat16": (weights, "MODEL.PRECISION", "bfloat16"),
        "ONNX in float32": (onnx,),
        "ONNX in int8": (int8,),
    }
    native = choose_precision(config(None, weights, {"MODEL.PRECISION": "auto"})) == torch.bfloat16
    runs = {
        name: scored(folder / str(index), data, ways[name])
        for index, name in enumerate(ways)
        if name != "bfloat16" or native  # emulated, it is ten times as slow
    }
    if environment := held_to_avx2(folder):
        runs["The same, held to AVX2"] = scored(folder / "avx2", data, (int8,), **environment)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds voc5")
    parser.add_argument("--r50-weights", help="from benchmarks.r50; without them, no R50 columns")
    parser.add_argument("--output", type=Path, default=Path("output/accuracy"))
    args = parser.parse_args()
    tune_process()
    data = Detectors(args.data, args.output).data("voc5")
    models = {"tiny": BUNDLED_MODEL} | ({"R50-FPN": args.r50_weights} if args.r50_weights else {})
    columns = {
        name: runs_of(weights, data, args.output / "back_ends" / name)
        for name, weights in models.items()
    }
    header("", *(f"{name}: {title}" for name in models for title in ("AP", "AP50", "agreement")))
    for way in columns["tiny"]:
        cells = []
        for runs in columns.values():
            box = json.loads((runs[way] / "results.json").read_text())["bbox"]
            share = agreement(runs["float32"], runs[way])
            cells += [f"{box['AP']:.2f}", f"{box['AP50']:.1f}", f"{share:.1%}"]
        row(way, *cells)


if __name__ == "__main__":
    main()
