"""A project that knows nothing of this one goes through the commands as the docs give them."""

import json
import subprocess
import sys

import cv2
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import DefaultPredictor
from support import assert_same_detections, results_in, run, write_shapes

from relation_rcnn import Detector, evaluate

PROJECT = """
import json

import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog, detection_utils
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from detectron2.structures import BoxMode
from torch import nn


def add_toy_config(cfg):
    cfg.MODEL.TOY_NET = CfgNode({"WIDTHS": (8, 8, 8)})
    cfg.TOY = CfgNode({"NOISE": 0.0, "GAIN": 1.0})


@BACKBONE_REGISTRY.register()
class ToyNet(Backbone):
    def __init__(self, cfg, input_shape):
        super().__init__()
        self.gain, self.widths = cfg.TOY.GAIN, [3, *cfg.MODEL.TOY_NET.WIDTHS]
        pairs = zip(self.widths, self.widths[1:])
        self.stages = nn.ModuleList(nn.Conv2d(a, b, 5, 2, 2) for a, b in pairs)

    def forward(self, x):
        for stage in self.stages:
            x = stage(x).relu()
        return {"toy": x * self.gain}

    def output_shape(self):
        return {"toy": ShapeSpec(channels=self.widths[-1], stride=8)}


def mapper(record, noise):
    image = torch.tensor(detection_utils.read_image(record["file_name"], "BGR").copy())
    image = image.permute(2, 0, 1) + noise * torch.randn(3, 96, 96)
    labels = detection_utils.annotations_to_instances(record["annotations"], (96, 96))
    return record | {"image": image, "instances": labels}


def records(split):
    with open(f"data/{split}/_annotations.coco.json") as file:
        coco = json.load(file)
    found = [
        {"file_name": f"data/{split}/{image['file_name']}", "image_id": image["id"]}
        | {"height": 96, "width": 96, "annotations": []}
        for image in coco["images"]
    ]
    for box in coco["annotations"]:
        x, y, w, h = box["bbox"]
        label = {"bbox": [x, y, x + w, y + h], "bbox_mode": BoxMode.XYXY_ABS}
        found[box["image_id"]]["annotations"].append(label | {"category_id": box["category_id"]})
    return found


for split in ("train", "val"):
    DatasetCatalog.register(f"toy_{split}", lambda split=split: records(split))
    MetadataCatalog.get(f"toy_{split}").thing_classes = ["disc", "square"]
"""

STOCK_TRAINING = """
import sys
from functools import partial

from detectron2.config import get_cfg
from detectron2.data import build_detection_train_loader
from detectron2.engine import DefaultTrainer, default_setup

import toy_project


class Trainer(DefaultTrainer):
    @classmethod
    def build_train_loader(cls, cfg):
        mapper = partial(toy_project.mapper, noise=cfg.TOY.NOISE)
        return build_detection_train_loader(cfg, mapper=mapper)

    def build_writers(self):
        return []


cfg = get_cfg()
toy_project.add_toy_config(cfg)
cfg.merge_from_file("toy.yaml")
default_setup(cfg, None)
Trainer(cfg).train()
assert "relation_rcnn" not in sys.modules
"""

CONFIG = """
MODEL:
  DEVICE: cpu
  PIXEL_STD: [57.0, 57.0, 57.0]
  BACKBONE: {NAME: ToyNet}
  TOY_NET: {WIDTHS: [8, 16, 16]}
  ANCHOR_GENERATOR: {SIZES: [[32]], ASPECT_RATIOS: [[1.0]]}
  RPN: {IN_FEATURES: [toy], POST_NMS_TOPK_TRAIN: 24, POST_NMS_TOPK_TEST: 24}
  ROI_HEADS: {NAME: StandardROIHeads, IN_FEATURES: [toy], NUM_CLASSES: 2}
  ROI_BOX_HEAD: {NAME: FastRCNNConvFCHead, NUM_FC: 2, FC_DIM: 32, POOLER_RESOLUTION: 4}
TOY: {NOISE: 2.0, GAIN: 2.0}
INPUT: {MIN_SIZE_TRAIN: [96], MIN_SIZE_TEST: 96}
DATASETS: {TRAIN: [toy_train], TEST: [toy_val]}
DATALOADER: {NUM_WORKERS: 0}
SOLVER: {IMS_PER_BATCH: 2, BASE_LR: 0.03, WARMUP_ITERS: 10, STEPS: [], MAX_ITER: 120}
SEED: 1
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The project's folder, after the stock trainer has written its run to `output`."""
    write_shapes(tmp_path / "data", (12, 6), first_id=0)
    for name, text in (
        ("toy_project.py", PROJECT),
        ("train.py", STOCK_TRAINING),
        ("toy.yaml", CONFIG),
    ):
        (tmp_path / name).write_text(text)
    subprocess.run(
        [sys.executable, "train.py"], cwd=tmp_path, check=True, stdout=subprocess.DEVNULL
    )
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    for catalog in DatasetCatalog, MetadataCatalog:
        for name in "toy_train", "toy_val":
            catalog.pop(name, None)


def test_a_stock_trained_project_is_upgraded_scored_run_and_exported(project, capsys):
    stock = "--config-file", "output/config.yaml", "--weights", "output/model_final.pth"
    upgraded = "--import", "toy_project", "--weights", "upgraded/model_final.pth"
    assert run("upgrade", *stock, "--output", "upgraded") == 1
    assert "'ToyNet', which is not registered" in capsys.readouterr().err

    flags = "--import", "toy_project", "--output", "upgraded", "--steps", 20
    assert run("upgrade", *stock, *flags) == 0
    scores = json.loads((project / "upgraded/upgrade.json").read_text())
    assert scores["after"]["bbox"]["AP"] > scores["before"]["bbox"]["AP"] > 0
    stored = json.loads(torch.load("upgraded/model_final.pth", weights_only=True)["config"])
    assert (stored["TOY"]["GAIN"], stored["MODEL"]["TOY_NET"]) == (2, {"WIDTHS": [8, 16, 16]})

    assert run("eval", *upgraded, "--output", "scored") == 0
    expected = results_in(project / "upgraded")["bbox"]["AP"]
    assert results_in(project / "scored")["bbox"]["AP"] == pytest.approx(expected, abs=1)

    image = "data/val/val0.png"
    assert run("predict", image, *upgraded, "--confidence-threshold", 0.1) == 0
    found = json.loads((project / "output/predict/detections.json").read_text())
    assert found and {each["class_name"] for each in found} <= {"disc", "square"}

    assert run("export", *upgraded, "--output", "model.onnx") == 0
    in_torch = Detector("upgraded/model_final.pth", opts=["MODEL.PRECISION", "float32"])
    pixels = cv2.imread(image)
    in_onnx = Detector("model.onnx")(pixels)["instances"]
    assert_same_detections(in_onnx, in_torch(pixels)["instances"].to("cpu"), 0.01)

    # A model that keeps the refiner, but not the learned NMS, exports too.
    plain = ["MODEL.POSTPROCESSOR.NAME", "NMS", "MODEL.PRECISION", "float32"]
    assert run("export", *upgraded, "--output", "plain.onnx", *plain) == 0
    in_torch = Detector("upgraded/model_final.pth", opts=plain)(pixels)["instances"]
    assert_same_detections(Detector("plain.onnx")(pixels)["instances"], in_torch, 0.01)

    scores = evaluate(weights="upgraded/model_final.pth", imports="toy_project")
    assert scores["bbox"]["AP"] == results_in(project / "scored")["bbox"]["AP"]

    # In Python, the project's own CfgNode gives what Detectron2's predictor does.
    sys.modules["toy_project"].add_toy_config(cfg := get_cfg())
    cfg.merge_from_file("toy.yaml")
    cfg.MODEL.WEIGHTS = "output/model_final.pth"
    ours = Detector(None, cfg, opts=["MODEL.PRECISION", "float32"])
    assert_same_detections(ours(pixels)["instances"], DefaultPredictor(cfg)(pixels)["instances"])
