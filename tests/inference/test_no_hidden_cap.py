"""Neither a limit nor an overflow drops detections without a word."""

import json

import cv2
import numpy as np
import pytest
import torch
from support import ROOT, STOCK, assert_same_detections, config, photo, run, seeded_model, words

from relation_rcnn import Detector, InputError
from relation_rcnn.checkpoints.format import write_checkpoint
from relation_rcnn.inference import headroom

STORED = ROOT / "tests/checkpoints/format_1"
UNRESIZED = {"INPUT.MIN_SIZE_TEST": 0}


def crowd(rows):
    """Two shapes for each of rows x rows tiles."""
    tiles = [cv2.imread(str(STORED / f"data/{i % 15}.png")) for i in range(rows * rows)]
    return np.vstack([np.hstack(tiles[row * rows :][:rows]) for row in range(rows)])


def predicted(folder, image, *args, weights=STORED / "model.pth"):
    cv2.imwrite(str(folder / "in.png"), image)
    assert run("predict", folder / "in.png", "--weights", weights, "--output", folder, *args) == 0
    return json.loads((folder / "detections.json").read_text())


@pytest.mark.parametrize("postprocessor", ["LearnedNMS", "NMS"])
def test_a_crowd_is_not_cut_at_the_usual_limits(tmp_path, capsys, postprocessor):
    settings = UNRESIZED | {"MODEL.POSTPROCESSOR.NAME": postprocessor}
    image = np.tile(crowd(1), (8, 8, 1))
    assert len(predicted(tmp_path, image, settings)) > 0.9 * 128
    assert "may be missing" not in capsys.readouterr().out


@pytest.mark.parametrize("key", ["TEST.DETECTIONS_PER_IMAGE", "MODEL.RPN.POST_NMS_TOPK_TEST"])
def test_a_limit_that_the_user_set_holds(tmp_path, key):
    assert 0 < len(predicted(tmp_path, crowd(4), UNRESIZED | {key: 12})) <= 12


def test_an_ordinary_image_runs_once_and_gives_the_same_after_a_crowd():
    detector, runs = Detector(STORED / "model.pth", opts=["INPUT.MIN_SIZE_TEST", 0]), []
    expected = detector(crowd(1))["instances"]
    detector.backend.keep_all(0.5)
    detector(crowd(4))
    detector.backend.model.register_forward_hook(lambda *_: runs.append(1))
    assert_same_detections(detector(crowd(1))["instances"], expected, 1e-6)
    assert len(runs) == 1


def test_stock_heads_pass_their_limit_up_to_the_stated_one(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(headroom, "MAX_DETECTIONS", 150)
    cfg = config(STOCK | {"MODEL.RPN.POST_NMS_TOPK_TEST": 200, "MODEL.RPN.PRE_NMS_TOPK_TEST": 200})
    write_checkpoint(tmp_path / "m.pth", seeded_model(cfg).state_dict(), cfg, list("abc"))
    found = predicted(tmp_path, photo(), "--confidence-threshold", 0, weights=tmp_path / "m.pth")
    assert len(found) == 150
    assert "in.png, at the limit of 150 detections" in capsys.readouterr().out


def test_an_onnx_file_says_what_its_fixed_settings_drop(tmp_path, capsys):
    model = tmp_path / "m.onnx"
    model.write_text("older")
    limit = {"TEST.DETECTIONS_PER_IMAGE": 1}
    assert run("export", "--weights", STORED / "model.pth", "--output", model, limit) == 0
    assert str(tmp_path / "earlier/run") in capsys.readouterr().out
    assert (tmp_path / "earlier/run/m.onnx").read_text() == "older"
    assert len(predicted(tmp_path, crowd(1), "--confidence-threshold", 0, weights=model)) == 1
    said = capsys.readouterr().out
    assert "fixed limit of 1 detections" in said and "drops scores under 0.05" in said
    assert run("eval", "--data", STORED / "data", "--weights", model, "--output", tmp_path) == 0
    assert "fixed limit of 1 detections is too low for" in capsys.readouterr().out


def test_a_model_that_was_trained_on_crowds_keeps_room_for_them(tmp_path, capsys):
    settings = UNRESIZED | {"TEST.DETECTIONS_PER_CROWDED_IMAGE": 300}
    flags = "--weights", STORED / "model.pth", "--output", tmp_path / "m.onnx"
    assert run("export", *flags, settings) == 0
    image = np.tile(crowd(1), (6, 6, 1))
    for detector in Detector(tmp_path / "m.onnx"), Detector(flags[1], opts=words(settings)):
        assert len(detector(image)["instances"]) > 100
    assert len(predicted(tmp_path, crowd(4), weights=tmp_path / "m.onnx")) > 20
    assert "may be missing" not in capsys.readouterr().out


def scaled(path, settings, factors):
    cfg = config(settings)
    weights = seeded_model(cfg).state_dict()
    for name, factor in factors.items():
        weights[name] *= factor
    write_checkpoint(path, weights, cfg, list("abc"))
    return path


RPN, HEAD = "proposal_generator.rpn_head.", "roi_heads.box_head."
OVERFLOWS = {  # each is undone by the layer after it
    "rpn": {RPN + "conv.weight": 1e7, RPN + "objectness_logits.weight": 1e-7}
    | {RPN + "anchor_deltas.weight": 1e-7},
    "box head": {HEAD + "fc1.weight": 1e7, HEAD + "fc2.weight": 1e-7},
}


@pytest.mark.parametrize("settings", [{}, STOCK], ids=["relation", "stock"])
@pytest.mark.parametrize("part", OVERFLOWS)
def test_an_overflow_runs_again_in_float32(tmp_path, settings, part):
    path, image = (
        scaled(tmp_path / "m.pth", settings, OVERFLOWS[part]),
        cv2.resize(photo(), (96, 96)),
    )
    half = Detector(path, opts=["MODEL.PRECISION", "float16"])
    half.backend.batch_size = 2
    for output in half([image, image]):
        assert_same_detections(output["instances"], Detector(path)(image)["instances"])


def test_the_views_are_drawn_after_an_overflow(tmp_path):
    path = scaled(tmp_path / "m.pth", {"MODEL.PRECISION": "float16"}, OVERFLOWS["rpn"])
    flags = "--compare", "--show-relations", "--confidence-threshold", 0.1
    assert predicted(tmp_path, photo(), *flags, weights=path)
    assert cv2.imread(str(tmp_path / "in.relations.png")).std() > 10


@pytest.mark.parametrize(
    "settings, factors",
    [
        ({"MODEL.PRECISION": "bfloat16"}, {HEAD + "fc1.weight": 1e30, HEAD + "fc2.weight": 1e30}),
        ({}, {"backbone.bottom_up.stem.conv1.weight": torch.nan}),
        ({"MODEL.PIXEL_STD": [0.0] * 3}, {}),
    ],
)
def test_what_is_not_finite_in_float32_fails(tmp_path, capsys, settings, factors):
    path = scaled(tmp_path / "m.pth", STOCK | settings, factors)
    assert run("predict", STORED / "data/0.png", "--weights", path, "--output", tmp_path) == 1
    assert "not finite" in "".join(capsys.readouterr())
    with pytest.raises(InputError, match="not finite"):
        Detector(path)(photo())
