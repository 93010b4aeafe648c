"""What release 0.1.0 stored opens whole, and detects as it did."""

import json
import shutil
from pathlib import Path

import cv2
import pytest
import torch
from detectron2.structures import Boxes, Instances
from support import assert_same_detections, run

from relation_rcnn import Detector
from relation_rcnn.checkpoints.format import read_checkpoint
from relation_rcnn.data.named_splits import INFERRED

STORED = Path(__file__).with_name("format_1")
EXPECTED = json.loads((STORED / "expected.json").read_text())
RESUMABLE = "run/model_0000249.pth"


def assert_detects_as_stored(detector, model):
    assert detector.class_names == ["disc", "square"]
    for name, rows in EXPECTED[model].items():
        rows = torch.tensor(rows)
        fields = {"pred_boxes": Boxes(rows[:, :4]), "scores": rows[:, 4]}
        expected = Instances((96, 96), **fields, pred_classes=rows[:, 5].long())
        found = detector(cv2.imread(str(STORED / "data" / name)))["instances"]
        assert_same_detections(found.to("cpu"), expected)


@pytest.mark.parametrize("model", ["model.pth", "model.onnx", RESUMABLE])
def test_a_stored_model_detects_the_same(model):
    assert_detects_as_stored(Detector(STORED / model), model)


@pytest.mark.parametrize("model", ["model.pth", RESUMABLE])
def test_a_dumped_config_detects_the_same(model):
    assert_detects_as_stored(Detector(STORED / model, STORED / "run/config.yaml"), model)


def test_a_stored_model_with_two_spellings_of_a_class_is_scored_on_both(tmp_path):
    names = ["hard hat", "hard_hat"]
    torch.save(torch.load(STORED / "model.pth") | {"class_names": names}, tmp_path / "model.pth")
    assert Detector(tmp_path / "model.pth").class_names == names
    labels = shutil.copytree(STORED / "data", tmp_path / "data") / "labels.json"
    text = labels.read_text()
    labels.write_text(text.replace('"disc"', '"hard hat"').replace('"square"', '"hard_hat"'))
    flags = "--weights", tmp_path / "model.pth", "--output", tmp_path / "eval"
    assert run("eval", "--data", labels, *flags) == 0
    results = json.loads((tmp_path / "eval/results.json").read_text())
    assert results["bbox"]["AP50"] > 90 and len(results["coverage"]["classes_scored"]) == 1


def test_a_stored_run_resumes_with_its_optimizer_schedule_and_split(tmp_path):
    shutil.copytree(STORED / "run", tmp_path / "run")
    assert run("train", "--resume", "--output", tmp_path / "run", "--data", STORED / "data") == 0
    state = torch.load(tmp_path / "run/model_final.pth", weights_only=True)["trainer"]
    assert {int(s["step"]) for s in state["_trainer"]["optimizer"]["state"].values()} == {253}
    assert state["hooks"]["LRScheduler"]["last_epoch"] == 253
    assert json.loads((tmp_path / "run/results.json").read_text())["bbox"]["AP50"] > 90
    detections = json.loads((tmp_path / "run/coco_instances_results.json").read_text())
    images = json.loads((STORED / "data/labels.json").read_text())["images"]
    scored = {d["image_id"] for d in detections}
    names = [image["file_name"] for image in images if image["id"] in scored]
    assert sorted(names) == EXPECTED["validation_images"]
    resumed = read_checkpoint(str(tmp_path / "run/model_final.pth"))
    assert resumed.extra["format_version"] == 3 and len(resumed.photos - {INFERRED}) == 12
    assert resumed.stored("DATASETS.HOLD_OUT") == "shuffled"
