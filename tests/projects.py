"""A small stock model of each kind, with a registered dataset, as a user's project has them.

A test module imports the fixtures `registered` and `no_plots`, which apply to all of its tests.
"""

import json
from functools import partial

import cv2
import pytest
import torch
import torch.nn.functional as F
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.modeling import (
    BACKBONE_REGISTRY,
    Backbone,
)
from detectron2.projects.point_rend import add_pointrend_config
from detectron2.structures import BoxMode
from support import (
    CONFIGS,
    NARROW,
    assert_same_detections,
    run,
    seeded_model,
)
from torch import nn

from relation_rcnn import Detector
from relation_rcnn.checkpoints.settings import default_config

CLASSES, KEYPOINTS = ["disc", "square"], 5
SMALL = NARROW | {
    "MODEL.WEIGHTS": "",
    "MODEL.BACKBONE.NAME": "PooledPixels",
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 4,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 1,
    "MODEL.RPN.IN_FEATURES": ["p4"],
    "MODEL.ROI_HEADS.IN_FEATURES": ["p4"],
    "MODEL.ANCHOR_GENERATOR.SIZES": [[32]],
    "MODEL.ROI_HEADS.NUM_CLASSES": 2,
    "MODEL.ROI_MASK_HEAD.NUM_CONV": 1,
    "DATASETS.TRAIN": ("kinds_train",),
    "DATASETS.TEST": ("kinds_val",),
    "MODEL.RELATION.NUM_MODULES": (1, 0),
    "TEST.DETECTIONS_PER_IMAGE": 10,
}
MASKS = {"MODEL.MASK_ON": True}
SEMANTIC = {"MODEL.SEM_SEG_HEAD.IN_FEATURES": ["p4"], "MODEL.SEM_SEG_HEAD.CONVS_DIM": 32}
KINDS = {
    "Faster R-CNN": {},
    "Cascade R-CNN": {
        "MODEL.ROI_HEADS.NAME": "CascadeROIHeads",
        "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
    },
    "C4": {
        "MODEL.ROI_HEADS.NAME": "Res5ROIHeads",
        "MODEL.ROI_BOX_HEAD.NAME": "",
        "MODEL.ROI_BOX_HEAD.NUM_FC": 0,
        "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION": 6,
    },
    "Mask R-CNN": MASKS,
    "Keypoint R-CNN": {
        "MODEL.KEYPOINT_ON": True,
        "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": KEYPOINTS,
    },
    "PointRend": MASKS
    | {
        "MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES": True,
        "MODEL.ROI_MASK_HEAD.NAME": "PointRendMaskHead",
        "MODEL.ROI_MASK_HEAD.POOLER_TYPE": "",
        "MODEL.ROI_MASK_HEAD.IN_FEATURES": ["p4"],
        "MODEL.ROI_MASK_HEAD.FC_DIM": 8,
        "MODEL.ROI_MASK_HEAD.POINT_HEAD_ON": True,
        "MODEL.POINT_HEAD.IN_FEATURES": ["p4"],
        "MODEL.POINT_HEAD.FC_DIM": 8,
        "MODEL.POINT_HEAD.NUM_CLASSES": 2,
        "MODEL.POINT_HEAD.SUBDIVISION_STEPS": 3,
        "INPUT.MASK_FORMAT": "bitmask",
    },
    "Panoptic FPN": MASKS | SEMANTIC | {"MODEL.META_ARCHITECTURE": "PanopticFPN"},
    "RetinaNet": {
        "MODEL.META_ARCHITECTURE": "RetinaNet",
        "MODEL.RETINANET.IN_FEATURES": ["p4"],
        "MODEL.RETINANET.NUM_CONVS": 1,
        "MODEL.RETINANET.NUM_CLASSES": 2,
        "MODEL.RETINANET.SCORE_THRESH_TEST": 0.001,
        "MODEL.ROI_HEADS.NUM_CLASSES": 80,
    },
    "Rotated boxes": {
        "MODEL.PROPOSAL_GENERATOR.NAME": "RRPN",
        "MODEL.ANCHOR_GENERATOR.NAME": "RotatedAnchorGenerator",
        "MODEL.RPN.BBOX_REG_WEIGHTS": (1.0,) * 5,
        "MODEL.ROI_HEADS.NAME": "RROIHeads",
        "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignRotated",
        "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS": (1.0,) * 5,
    },
    "Semantic segmentation": SEMANTIC | {"MODEL.META_ARCHITECTURE": "SemanticSegmentor"},
}


@BACKBONE_REGISTRY.register()
class PooledPixels(Backbone):
    """One map of 16 channels, which is as wide as these models' res4."""

    def __init__(self, cfg, input_shape):
        super().__init__()
        self.conv = nn.Conv2d(3, 16, 3, padding=1)
        self._out_features = ["p4"]
        self._out_feature_channels, self._out_feature_strides = {"p4": 16}, {"p4": 8}

    def forward(self, x):
        return {"p4": self.conv(F.avg_pool2d(x, 8))}


def records_in(folder):
    labels = json.loads((folder / "_annotations.coco.json").read_text())
    return [
        {
            "file_name": str(folder / image["file_name"]),
            "annotations": [
                {
                    "bbox": BoxMode.convert(box["bbox"], BoxMode.XYWH_ABS, BoxMode.XYXY_ABS),
                    "bbox_mode": BoxMode.XYXY_ABS,
                    "category_id": box["category_id"] - 1,
                    "segmentation": box["segmentation"],
                    "keypoints": box["keypoints"][: 3 * KEYPOINTS],
                }
                for box in labels["annotations"]
                if box["image_id"] == image["id"]
            ],
        }
        for image in labels["images"][:2]
    ]


@pytest.fixture(scope="module", autouse=True)
def registered(outlined_shapes):
    for split in ("train", "val"):
        DatasetCatalog.register(f"kinds_{split}", partial(records_in, outlined_shapes / split))
        MetadataCatalog.get(f"kinds_{split}").thing_classes = CLASSES
    yield
    for split in ("train", "val"):
        DatasetCatalog.remove(f"kinds_{split}")


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """Rendering them would take most of the time, and no kind of model changes them."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *args, **options: None)


def config_of(settings):
    cfg = default_config()
    if "MODEL.POINT_HEAD.FC_DIM" in settings:
        add_pointrend_config(cfg)
    cfg.merge_from_file(str(CONFIGS / "base_fpn.yaml"))
    cfg.merge_from_list(flat(SMALL | settings))
    return cfg


def five_lines(kind):
    cascade = "Cascade" if kind == "Cascade R-CNN" else ""
    return {
        "MODEL.ROI_HEADS.NAME": f"Relation{cascade}ROIHeads",
        "MODEL.ROI_BOX_HEAD.NAME": "RelationBoxHead",
        "MODEL.POSTPROCESSOR.NAME": "LearnedNMS",
    }


class Project:
    """A stock model's config and weights, and the commands on them."""

    def __init__(self, kind, folder, settings=None):
        self.kind, self.output = kind, folder / "output"
        self.cfg = config_of(KINDS.get(kind, {}) | (settings or {}))
        self.weights, file = folder / "stock.pth", folder / "config.yaml"
        torch.save({"model": seeded_model(self.cfg).state_dict()}, self.weights)
        file.write_text(self.cfg.dump())
        self.flags = ["--config-file", file, "--weights", self.weights]
        self.flags += ["--import", "detectron2.projects.point_rend"] * (kind == "PointRend")
        model = self.cfg.MODEL
        self.tasks = {"bbox", *["segm"] * model.MASK_ON, *["keypoints"] * model.KEYPOINT_ON}
        self.image = DatasetCatalog.get("kinds_val")[0]["file_name"]

    def run(self, command, *args, output=None):
        return run(command, *self.flags, "--output", output or self.output, *args)

    def detect(self, settings=None):
        return Detector(self.weights, self.cfg, opts=flat(settings or {}))(cv2.imread(self.image))


def flat(settings):
    return [word for pair in settings.items() for word in pair]


def walk_upgrade(project):
    yield project.run("upgrade", "--steps", 3)
    tried = json.loads((project.output / "upgrade.json").read_text())
    assert all(project.tasks == tried[part].keys() for part in ("before", "refiner", "fitted"))
    stock = torch.load(project.weights)["model"]
    upgraded = torch.load(project.output / "model_final.pth")["model"]
    assert all(torch.equal(value.cpu(), upgraded[key]) for key, value in stock.items())
    before, after = project.detect(), Detector(project.output / "model_final.pth")
    after = after(cv2.imread(project.image))
    assert after.keys() == before.keys()
    assert after["instances"].get_fields().keys() == before["instances"].get_fields().keys()


def assert_refused(status, capsys, reason):
    lines = capsys.readouterr().err.strip().splitlines()
    assert status != 0 and len(lines) == 1 and reason in lines[0], lines


def assert_same_instances(found, expected, tolerance=1e-3):
    """The same detections in the same order, with the same masks and keypoints."""
    assert_same_detections(found, expected, tolerance)
    for name in ("pred_masks", "pred_keypoints"):
        assert found.has(name) == expected.has(name)
        if found.has(name):
            assert (
                found.get(name).float().cpu() - expected.get(name).float().cpu()
            ).abs().mean() < 1e-3
