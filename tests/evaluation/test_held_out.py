"""On data with no splits, `eval` scores whatever the model was not trained on."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from builders import HEIGHT, WIDTH, write_voc
from PIL import Image
from support import FPN, NARROW, results_in, run

from relation_rcnn.checkpoints.format import read_checkpoint
from relation_rcnn.checkpoints.provenance import open_datasets
from relation_rcnn.checkpoints.settings import Settings
from relation_rcnn.data import load_dataset
from relation_rcnn.data.named_splits import photos_in

FORMAT_1 = Path(__file__).parent.parent / "checkpoints/format_1"


def add_photos(folder, numbers):
    write_voc(folder, {f"{number}.png": [("cat", 8, 4, 16, 8)] for number in numbers})
    for number in numbers:
        pixels = np.random.default_rng(number).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return folder


def counts(data, weights, output):
    assert run("eval", "--data", data, "--weights", weights, "--output", output) == 0
    covered = results_in(output)["coverage"]
    return [covered[f"images_{key}"] for key in ("scored", "left_out", "scored_but_trained_on")]


def test_a_checkpoint_knows_its_photos_wherever_they_go(tmp_path):
    data, output = add_photos(tmp_path / "data", range(15)), tmp_path / "eval"
    held_out = len(load_dataset(data).splits["val"])
    start = "--config-file", FPN, NARROW | {"MODEL.WEIGHTS": "", "SOLVER.MAX_ITER": 1}
    assert run("train", "--data", data, "--output", tmp_path / "a", *start) == 0
    first = tmp_path / "a/model_final.pth"
    moved = add_photos(data.rename(tmp_path / "moved"), range(15, 19))
    assert counts(moved, first, output) == [held_out + 4, 15 - held_out, 0]
    other = add_photos(tmp_path / "other", range(20, 30))
    assert counts(other, first, output) == [10, 0, 0]

    more = "--weights", first, {"SOLVER.MAX_ITER": 1, "DATASETS.HOLD_OUT": "none"}
    assert run("train", "--data", other, "--output", tmp_path / "b", *more) == 0
    second = tmp_path / "b/model_final.pth"
    assert len(read_checkpoint(str(second)).photos) == 15 - held_out + 10
    assert counts(other, second, output) == [10, 0, 10]
    datasets = open_datasets(Settings.for_weights(None, str(second), ["DATASETS.ROOT", other]))
    assert "val" in load_dataset(other).splits and not datasets.test()


@pytest.mark.parametrize(
    "own, name, expected",
    [("gone/data", "data", 3), ("gone/data", "other", 15), (FORMAT_1 / "data", "copy", 3)],
)
def test_format_1_knows_its_data_when_moved_or_copied(tmp_path, monkeypatch, own, name, expected):
    checkpoint = read_checkpoint(str(FORMAT_1 / "run/model_0000249.pth"))
    checkpoint.config["DATASETS"]["ROOT"] = str(tmp_path / own)
    monkeypatch.setattr("relation_rcnn.checkpoints.settings.read_checkpoint", lambda _: checkpoint)
    data = shutil.copytree(FORMAT_1 / "data", tmp_path / name)
    datasets = open_datasets(Settings.for_weights(None, "model.pth", ["DATASETS.ROOT", data]))
    assert len(datasets.to_score()[0].records) == expected
    assert not photos_in(datasets.test()) & datasets.trained
    assert name == "other" or datasets.test()[0].records == datasets.to_score()[0].records
