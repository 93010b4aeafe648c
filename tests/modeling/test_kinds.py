"""Every cell of docs/own-detector.md's table of model kinds, on a plain registered dataset."""

import json
import re
from functools import partial

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from detectron2.config import LazyConfig, instantiate
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.modeling import (
    BACKBONE_REGISTRY,
    META_ARCH_REGISTRY,
    ROI_BOX_HEAD_REGISTRY,
    ROI_HEADS_REGISTRY,
    Backbone,
    GeneralizedRCNN,
    StandardROIHeads,
    build_model,
)
from detectron2.modeling.roi_heads import FastRCNNConvFCHead
from detectron2.projects.point_rend import add_pointrend_config
from detectron2.structures import BitMasks, BoxMode, Keypoints
from support import (
    CONFIGS,
    NARROW,
    ROOT,
    assert_same_detections,
    example,
    losses_of,
    results_in,
    run,
    seeded_model,
)
from torch import nn

from relation_rcnn import Detector, InputError, export
from relation_rcnn.checkpoints.settings import default_config
from relation_rcnn.modeling import NMS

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
BOXES_ONLY = {
    "MODEL.MASK_ON": False,
    "MODEL.KEYPOINT_ON": False,
    "MODEL.META_ARCHITECTURE": "GeneralizedRCNN",
}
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
REASONS = {
    "Panoptic FPN": "semantic labels",
    "RetinaNet": "RetinaNet",
    "Rotated boxes": "rotated boxes",
    "Semantic segmentation": "detects no objects",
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


def table():
    text = (ROOT / "docs/own-detector.md").read_text()
    header, _, *rows = re.search(r"^\| Model \|.*?\n\n", text, re.M | re.S)[0].strip().splitlines()
    (_, *commands), *rows = ([c.strip(" `") for c in r.split("|")[1:-1]] for r in (header, *rows))
    return [(kind, *pair) for kind, *cells in rows for pair in zip(commands, cells)]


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


def walk_predict(project, settings=None):
    yield project.run("predict", project.image, "--confidence-threshold", 0.001, settings or {})
    first = json.loads((project.output / "detections.json").read_text())[0]
    fields = {"bbox": "bbox", "segm": "segmentation", "keypoints": "keypoints"}
    assert all(first[fields[task]] for task in project.tasks)


def walk_eval(project):
    yield project.run("eval")
    results = results_in(project.output)
    assert all(results[task]["AP"] >= 0 for task in project.tasks)
    assert results["coverage"]["classes_scored"] == CLASSES


def walk_train(project):
    """The config has other classes than the data."""
    counts = {key: 7 for key in SMALL | KINDS[project.kind] if key.endswith("NUM_CLASSES")}
    yield project.run("train", counts | {"SOLVER.MAX_ITER": 2})
    assert project.tasks <= results_in(project.output).keys()
    trained = Detector(project.output / "model_final.pth")
    assert trained.class_names == CLASSES
    assert trained(cv2.imread(project.image))["instances"].pred_classes.max() < 2


def walk_five_lines(project):
    """They run, give the stock detections under NMS, and every parameter of theirs trains."""
    lines = five_lines(project.kind)
    yield from walk_predict(project, lines)
    stock, ours = project.detect(), project.detect(lines | {"MODEL.POSTPROCESSOR.NAME": "NMS"})
    assert_same_detections(stock["instances"], ours["instances"])
    for name in stock["instances"].get_fields().keys() & {"pred_masks", "pred_keypoints"}:
        difference = stock["instances"].get(name).float() - ours["instances"].get(name).float()
        assert difference.abs().mean() < 1e-3
    model, batch = seeded_model(config_of(KINDS[project.kind] | lines)), labelled_example()
    losses = losses_of(model, [batch])
    sum(losses.values()).backward()
    assert losses["loss_duplicates"] > 0
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
    assert any(p.grad.any() for name, p in model.named_parameters() if ".relations." in name)


def labelled_example():
    item = example(2)
    centres = F.pad(item["instances"].gt_boxes.get_centers(), [0, 1], value=2)
    item["instances"].gt_keypoints = Keypoints(centres[:, None].repeat(1, KEYPOINTS, 1))
    item["instances"].gt_masks = BitMasks(item["image"][:2] > 100)
    return item | {"sem_seg": (item["image"][0] > 100).long()}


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


def walk_export(project, settings=None):
    """The image has fewer proposals than the one that the graph is traced on."""
    lines = five_lines(project.kind) | (settings or {})
    file = project.output / "model.onnx"
    yield project.run("export", lines, output=file)
    found = Detector(file)(cv2.imread(project.image))["instances"]
    assert_same_detections(found, project.detect(lines)["instances"], 0.01)


def assert_refused(status, capsys, reason):
    lines = capsys.readouterr().err.strip().splitlines()
    assert status != 0 and len(lines) == 1 and reason in lines[0], lines


def test_the_table_has_every_kind_and_command():
    assert [kind for kind, _, _ in table()] == [kind for kind in KINDS for _ in range(6)]


@pytest.mark.parametrize("kind, command, cell", table())
def test_cell(kind, command, cell, tmp_path, capsys):
    """Each walk yields its command's exit status, and then checks the results."""
    project = Project(kind, tmp_path)
    walk = partial(globals()["walk_" + command.lower().replace(" ", "_")], project)
    capsys.readouterr()
    if cell == "no":
        assert_refused(next(walk()), capsys, REASONS[kind])
    elif cell == "boxes":
        assert_refused(next(walk()), capsys, "boxes only")
        assert list(walk(BOXES_ONLY)) == [0]
    else:
        assert cell == "yes"
        for status in walk():
            assert status == 0, capsys.readouterr().err


def test_c4_shares_res5_with_its_mask_head(tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, "C4", KINDS["C4"] | MASKS)
    assert list(walk_five_lines(Project("C4", tmp_path))) == [0]


@pytest.mark.parametrize("kind", ["RetinaNet", "Rotated boxes", "Semantic segmentation"])
def test_the_five_lines_are_refused_in_a_users_own_script_too(kind):
    with pytest.raises(InputError, match="no ROI heads|rotated boxes"):
        build_model(config_of(KINDS[kind] | five_lines(kind)))


@pytest.mark.parametrize("kind", ["RetinaNet", "Panoptic FPN"])
def test_augmentation_is_refused_where_detectron2_has_none(kind, tmp_path):
    with pytest.raises(InputError, match=r"TEST\.AUG"):
        Project(kind, tmp_path).detect({"TEST.AUG.ENABLED": True})


def test_upgrade_takes_point_rends_first_names(tmp_path):
    project = Project("PointRend", tmp_path)
    weights = torch.load(project.weights)["model"]
    old = {re.sub(r"mask_head\.(point|coarse)", r"mask_\1", k): v for k, v in weights.items()}
    torch.save({"model": old}, project.weights)
    names = {"MODEL.ROI_HEADS.NAME": "PointRendROIHeads"}
    assert project.run("upgrade", "--steps", 1, names) == 0
    upgraded = torch.load(project.output / "model_final.pth")["model"]
    assert all(torch.equal(value.cpu(), upgraded[key]) for key, value in weights.items())


@ROI_BOX_HEAD_REGISTRY.register()
class OwnWidthHead(FastRCNNConvFCHead):
    @classmethod
    def from_config(cls, cfg, input_shape):
        return super().from_config(cfg, input_shape) | {"fc_dims": [12]}


@ROI_HEADS_REGISTRY.register()
class OwnROIHeads(StandardROIHeads):
    pass


@META_ARCH_REGISTRY.register()
class OwnInference(GeneralizedRCNN):
    def inference(self, *args, **options):
        return super().inference(*args, **options)


def test_upgrade_takes_a_box_head_whose_width_the_config_does_not_tell(tmp_path):
    project = Project("own", tmp_path, {"MODEL.ROI_BOX_HEAD.NAME": "OwnWidthHead"})
    assert list(walk_upgrade(project)) == [0]


@pytest.mark.parametrize(
    "key, name",
    [("MODEL.ROI_HEADS.NAME", "OwnROIHeads"), ("MODEL.META_ARCHITECTURE", "OwnInference")],
)
def test_upgrade_does_not_drop_a_users_own_logic(tmp_path, capsys, key, name):
    assert_refused(Project("own", tmp_path, {key: name}).run("upgrade"), capsys, name)


def test_lazy_heads_follow_their_box_predictor():
    heads = LazyConfig.load(str(CONFIGS / "relation_fpn_lazy.py")).model.roi_heads
    heads.box_head.fc_dims = [16, 16]
    heads.box_predictor.input_shape = heads.postprocessor.feature_dim = 16
    heads.box_predictor.update(test_score_thresh=0.0, test_topk_per_image=7, test_nms_thresh=0.3)
    learned = instantiate(heads).postprocessor
    assert (learned.score_threshold, learned.detections_per_image) == (0.0, 7)
    heads.postprocessor = {"_target_": NMS, "detections_per_image": 100}
    greedy = instantiate(heads).postprocessor
    assert (greedy.iou_threshold, greedy.detections_per_image) == (0.3, 100)


@pytest.mark.parametrize("kind", ["Faster R-CNN", "Cascade R-CNN", "C4"])
def test_a_stock_model_exports_with_its_own_nms_as_the_refusal_advises(kind, tmp_path):
    project = Project(kind, tmp_path, {"TEST.DETECTIONS_PER_IMAGE": 100})
    model = {"weights": project.weights, "config_file": project.cfg, "output": tmp_path / "m.onnx"}
    with pytest.raises(InputError) as refusal:
        export(**model)
    file = export(**model, opts=re.search(r"set (\S+) (\w+)", str(refusal.value)).groups())
    assert_same_detections(
        Detector(file)(project.image)["instances"], project.detect()["instances"]
    )


def test_nms_that_was_traced_on_no_boxes_takes_any_number(tmp_path, monkeypatch):
    """The graph is traced on a flat image, in which nothing passes the threshold."""
    project = Project("Faster R-CNN", tmp_path, {"MODEL.ROI_HEADS.NAME": "RelationROIHeads"})
    grey = np.full((96, 96, 3), (104, 116, 124), np.uint8)
    best = Detector(project.weights, project.cfg)(grey)["instances"].scores.max().item()
    strict = {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": best + 0.02}
    monkeypatch.setattr("relation_rcnn.deployment.export_run.read_image", lambda _: grey)
    assert project.run("export", strict, output=tmp_path / "m.onnx") == 0
    empty, found = (o["instances"] for o in Detector(tmp_path / "m.onnx")([grey, project.image]))
    assert len(empty) == 0
    assert_same_detections(found, project.detect(strict)["instances"])


@pytest.mark.parametrize("kind", ["Keypoint R-CNN", "PointRend", "Panoptic FPN", "RetinaNet"])
def test_half_precision_gives_float32(kind, tmp_path):
    output = Project(kind, tmp_path).detect({"MODEL.PRECISION": "bfloat16"})
    found = output["instances"]
    values = [*output.values(), *found.get_fields().values(), found.pred_boxes.tensor]
    floats = [v for v in values if torch.is_tensor(v) and v.is_floating_point()]
    assert len(found) and {value.dtype for value in floats} == {torch.float32}


def test_a_head_of_one_odd_layer_takes_the_line_that_the_docs_give(tmp_path):
    head = {"MODEL.ROI_BOX_HEAD.NUM_FC": 1, "MODEL.ROI_BOX_HEAD.FC_DIM": 40}
    project = Project("Faster R-CNN", tmp_path, head)
    lines = five_lines(project.kind) | {"MODEL.POSTPROCESSOR.NAME": "NMS"}
    with pytest.raises(InputError, match=r"such as \(1,\)"):
        project.detect(lines)
    lines |= {"MODEL.RELATION.NUM_MODULES": [1], "MODEL.RELATION.NUM_RELATIONS": 8}
    assert_same_detections(project.detect(lines)["instances"], project.detect()["instances"])
