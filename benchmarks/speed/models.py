"""The trained models that are timed, and their exported files, made once for both columns."""

import json
from pathlib import Path
from typing import NamedTuple

from relation_rcnn.data import load_dataset
from relation_rcnn.paths import BUNDLED_MODEL

from .. import crowds
from ..subjects import exported, with_every_part
from ..timing import DEVICE

# For each model: how many photos are timed, and in how many rounds.
WORK = {"R50-FPN": (4, 3), "tiny": (24, 5)} if DEVICE == "cpu" else {}


class Model(NamedTuple):
    name: str
    weights: str
    onnx: str | None
    int8: str | None
    data: str
    photos: list[str]
    rounds: int


def prepare(output: Path, data: Path | None, r50_weights: str | None) -> Path:
    """Write the files into `output`, and return the list of them that `read_models` takes."""
    output.mkdir(parents=True, exist_ok=True)
    root = data or crowds.write_dataset(output / "data", {"train": 4, "val": 32}, (3, 10))
    splits = load_dataset(root).splits
    photos = [record["file_name"] for record in splits.get("test", splits["val"])]
    checkpoints = {"tiny": BUNDLED_MODEL}
    if r50_weights:
        checkpoints = {"R50-FPN": with_every_part(r50_weights, output / "r50.pth")} | checkpoints
    models = []
    for name, weights in checkpoints.items():
        onnx = int8 = None
        if DEVICE == "cpu":
            onnx = exported(weights, output / f"{name}.onnx")
            int8 = exported(weights, output / f"{name}_int8.onnx", data) if data else None
        count, rounds = WORK.get(name, (32, 5))
        models.append(Model(name, weights, onnx, int8, str(root), photos[:count], rounds))
    (output / "models.json").write_text(json.dumps(models))
    return output / "models.json"


def read_models(path: Path) -> list[Model]:
    return [Model(*fields) for fields in json.loads(path.read_text())]
