"""On data with no splits, `eval` scores whatever the model was not trained on."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from builders import HEIGHT, WIDTH, write_coco, write_images, write_voc
from detectron2.data import MetadataCatalog
from PIL import Image
from support import FPN, NARROW, config, results_in, run

from relation_rcnn.checkpoints.format import read_checkpoint
from relation_rcnn.checkpoints.provenance import open_datasets
from relation_rcnn.checkpoints.settings import Settings
from relation_rcnn.data import load_dataset
from relation_rcnn.data.named_splits import Datasets, photos_in
from relation_rcnn.evaluation.coverage import ground_truth, in_own_ids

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


def test_format_1_keeps_its_split_when_the_folder_grows(tmp_path):
    data, output = (shutil.copytree(FORMAT_1 / name, tmp_path / name) for name in ("data", "run"))
    weights = output / "model_0000249.pth"
    for path in [*data.iterdir(), weights]:
        os.utime(path, (1e9, 1e9))
    labels, added = json.loads((data / "labels.json").read_text()), ["00.png", "01.png", "55.png"]
    write_images(data, added)
    labels["images"] += [{"id": 90 + i, "file_name": name} for i, name in enumerate(added)]
    labels["annotations"] += [
        {"image_id": 90 + i, "category_id": labels["categories"][0]["id"], "bbox": [1, 1, 9, 9]}
        for i in range(3)
    ]
    (data / "labels.json").write_text(json.dumps(labels))
    held_out = json.loads((FORMAT_1 / "expected.json").read_text())["validation_images"]

    def files(splits):
        return sorted(Path(record["file_name"]).name for record in splits[0].records)

    opts = ["DATASETS.ROOT", data, "OUTPUT_DIR", output]
    assert files(open_datasets(Settings.for_training(None, None, opts, True)).test()) == held_out
    stored = torch.load(weights, weights_only=True)
    values = json.loads(stored["config"])
    values["DATASETS"]["ROOT"] = str(data)
    torch.save(stored | {"config": json.dumps(values)}, weights)
    os.utime(weights, (1e9, 1e9))
    fresh = Settings.for_weights(None, str(weights), opts)
    assert files(open_datasets(fresh).to_score("val")) == sorted(held_out + added)
    assert fresh.cfg.DATASETS.HOLD_OUT == "stable"
    assert counts(data, weights, tmp_path / "eval") == [6, 12, None]


def test_roboflow_names_join_photos_only_within_one_dataset(tmp_path):
    def exported(folder, copies):
        names = [f"IMG_{photo}_jpg.rf.{copy:032x}.png" for photo, copy in copies]
        write_images(folder, names)
        write_voc(folder, dict.fromkeys(names, [("cat", 8, 4, 16, 8)]))
        return config({"DATASETS.ROOT": str(folder), "DATASETS.HOLD_OUT": "none"})

    trained = photos_in(Datasets(exported(tmp_path / "a", [(1, 0), (2, 0)])).train())
    other = exported(tmp_path / "b", [(1, 1), (2, 1), (3, 1)])
    assert len(Datasets(other, trained).to_score()[0].records) == 3
    grown = exported(tmp_path / "a", [(1, 1), (3, 1)])
    assert len(Datasets(grown, trained).to_score()[0].records) == 1


def test_the_ground_truth_holds_what_is_scored_in_the_datas_own_ids(tmp_path):
    labels = {f"{index}.png": [("cat", 8, 4, 99, 8), ("Cat", 0, 0, 8, 8)] for index in range(20)}
    write_images(tmp_path, labels)
    write_coco(tmp_path / "all.json", labels, [{"id": 7, "name": "cat"}, {"id": 9, "name": "Cat"}])
    (split,) = Datasets(config({"DATASETS.ROOT": str(tmp_path)})).test()
    truth = ground_truth(split, split.classes, MetadataCatalog.get(split.register()).json_file)
    found = {r["image_id"]: [b | {"class": 0} for b in r["annotations"]] for r in split.records}

    def boxes(entries):
        return [(box["image_id"], box["category_id"], box["bbox"]) for box in entries]

    assert boxes(truth["annotations"]) == boxes(in_own_ids(split, split.classes, found))
    assert truth["categories"] == [{"id": 7, "name": "cat"}] and 0 < len(truth["images"]) < 20
    assert all(Path(i["file_name"]).stem == str(i["id"] - 1) for i in truth["images"])
