"""Fine-tune an R50-FPN with relation_fpn.yaml: python -m benchmarks.fine_tuning --data DIR

The benchmarks' R50-FPN stands in for the model zoo's. It is fine-tuned on aquarium by train_net.py,
once as the file has it and once with stock heads, under the same solver. It resumes.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from relation_rcnn.checkpoints.keywords import as_opts
from relation_rcnn.paths import FPN

from .detectors import Detectors, parse_arguments
from .subjects import STOCK, input_settings
from .timing import header, row

SCRIPT = Path(__file__).parents[1] / "train_net.py"
SHORT_RUN = {
    "INPUT.MIN_SIZE_TRAIN": (448,),
    "INPUT.MAX_SIZE_TRAIN": 746,
    "INPUT.MIN_SIZE_TEST": 448,
    "INPUT.MAX_SIZE_TEST": 746,
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.MAX_ITER": 600,
    "SOLVER.CHECKPOINT_PERIOD": 100,
    "TEST.EVAL_PERIOD": 600,
}
HEADS: dict[str, dict[str, Any]] = {
    "stock": STOCK | {"MODEL.RPN.POST_NMS_TOPK_TRAIN": 1000},
    "relation": {},
}
# Each row's heads in training, and its settings in testing.
ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    "Stock heads": ("stock", {}),
    "`relation_fpn.yaml`": ("relation", {}),
    "The same model, run with NMS and no refiner": (
        "relation",
        {"MODEL.REFINER.ENABLED": False, "MODEL.POSTPROCESSOR.NAME": "NMS"},
    ),
}


def train_net(output: Path, *words: object) -> dict[str, float]:
    """The box results of a run of the script, which is skipped if it has finished before."""
    if not (output / "results.json").exists():
        command = sys.executable, SCRIPT, "--output", output, *words
        subprocess.run(list(map(str, command)), check=True, stdout=sys.stderr)
    return json.loads((output / "results.json").read_text())["bbox"]


def fine_tuned(detectors: Detectors, heads: str) -> Path:
    start, output = detectors.checkpoint("voc5", "r50"), detectors.output / "fine_tuning" / heads
    flags = "--config-file", FPN, "--data", detectors.data("aquarium"), "--weights", start
    settings = input_settings(str(start)) | SHORT_RUN | HEADS[heads]
    train_net(output, "--resume", *flags, *as_opts(settings))
    return output / "model_final.pth"


def main() -> None:
    detectors, results = parse_arguments(__doc__), {}
    for index, (title, (heads, settings)) in enumerate(ROWS.items()):
        flags = "--data", detectors.data("aquarium"), "--weights", fine_tuned(detectors, heads)
        output = detectors.output / "fine_tuning" / f"test_{index}"
        words = "--eval-only", "--split", "test", *flags, *as_opts(settings)
        results[title] = train_net(output, *words)
    header("Fine-tuned on aquarium", "AP", "AP50")
    for title, result in results.items():
        row(title, f"{result['AP']:.1f}", f"{result['AP50']:.1f}")


if __name__ == "__main__":
    main()
