"""Every cell of docs/own-detector.md's table of model kinds, on a plain registered dataset."""

import json
import re
from functools import partial

import cv2
import pytest
import torch
import torch.nn.functional as F
from detectron2.modeling import (
    build_model,
)
from detectron2.structures import BitMasks, Keypoints
from projects import (
    CLASSES,
    KEYPOINTS,
    KINDS,
    MASKS,
    SMALL,
    Project,
    assert_refused,
    assert_same_instances,
    config_of,
    five_lines,
    no_plots,  # noqa: F401
    registered,  # noqa: F401
    walk_upgrade,
)
from support import (
    ROOT,
    example,
    losses_of,
    results_in,
    seeded_model,
    words,
)

from relation_rcnn import Detector, InputError

# The cells of `export` that are neither yes nor no, with the setting that the refusal advises.
PARTS = {
    "boxes": {"MODEL.MASK_ON": False},
    "instances": {"MODEL.META_ARCHITECTURE": "GeneralizedRCNN"},
}
REASONS = {
    "Panoptic FPN": "semantic labels",
    "RetinaNet": "RetinaNet",
    "Rotated boxes": "rotated boxes",
    "Semantic segmentation": "detects no objects",
}


def table():
    text = (ROOT / "docs/own-detector.md").read_text()
    header, _, *rows = re.search(r"^\| Model \|.*?\n\n", text, re.M | re.S)[0].strip().splitlines()
    (_, *commands), *rows = ([c.strip(" `") for c in r.split("|")[1:-1]] for r in (header, *rows))
    return [(kind, *pair) for kind, *cells in rows for pair in zip(commands, cells)]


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
    assert_same_instances(stock["instances"], ours["instances"])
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


def walk_export(project, settings=None):
    """The image has fewer proposals than the one that the graph is traced on."""
    lines = five_lines(project.kind) | (settings or {})
    file = project.output / "model.onnx"
    yield project.run("export", lines, output=file)
    found = Detector(file)(cv2.imread(project.image))["instances"]
    assert_same_instances(found, project.detect(lines)["instances"], 0.01)


WALKS = {
    "predict": walk_predict,
    "eval": walk_eval,
    "train": walk_train,
    "Five lines": walk_five_lines,
    "upgrade": walk_upgrade,
    "export": walk_export,
}


def test_the_table_has_every_kind_and_command():
    assert [kind for kind, _, _ in table()] == [kind for kind in KINDS for _ in range(6)]


@pytest.mark.parametrize("kind, command, cell", table())
def test_cell(kind, command, cell, tmp_path, capsys):
    """Each walk yields its command's exit status, and then checks the results."""
    project = Project(kind, tmp_path)
    walk = partial(WALKS[command], project)
    capsys.readouterr()
    if cell == "no":
        assert_refused(next(walk()), capsys, REASONS[kind])
    elif cell in PARTS:
        assert_refused(next(walk()), capsys, "set " + " ".join(words(PARTS[cell])))
        assert list(walk(PARTS[cell])) == [0]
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


@pytest.mark.parametrize("kind", ["Keypoint R-CNN", "PointRend", "Panoptic FPN", "RetinaNet"])
def test_half_precision_gives_float32(kind, tmp_path):
    output = Project(kind, tmp_path).detect({"MODEL.PRECISION": "bfloat16"})
    found = output["instances"]
    values = [*output.values(), *found.get_fields().values(), found.pred_boxes.tensor]
    floats = [v for v in values if torch.is_tensor(v) and v.is_floating_point()]
    assert len(found) and {value.dtype for value in floats} == {torch.float32}
