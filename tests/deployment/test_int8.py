"""`export --int8`: its gate on AP, its refusals, and what ONNX Runtime makes of the file."""

import json
import logging
import re
import tempfile
from collections import Counter

import builders
import numpy as np
import onnx
import onnxruntime
import pytest
from support import config, photo, run, seeded_model, write_shapes

from relation_rcnn import InputError, evaluate, export
from relation_rcnn.checkpoints.format import write_checkpoint
from relation_rcnn.data.named_splits import Datasets
from relation_rcnn.deployment.int8 import calibration, int8_run
from relation_rcnn.deployment.int8.quantizing import quantize
from relation_rcnn.deployment.int8.rounding import STEPS, rounded_weights
from relation_rcnn.deployment.int8.selection import activations, int8_nodes
from relation_rcnn.deployment.int8.validation import Validation
from relation_rcnn.deployment.onnx_graph import WholeDetector
from relation_rcnn.deployment.tracing import TRUNK, trace

NAMES = ["disc", "square"]
WITH_MASKS = {
    "MODEL.MASK_ON": True,
    "MODEL.ROI_HEADS.NUM_CLASSES": 2,
    "MODEL.ROI_MASK_HEAD.NUM_CONV": 2,
    "MODEL.REFINER.ENABLED": False,
    "MODEL.POSTPROCESSOR.NAME": "NMS",
}


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """A seeded Mask R-CNN's checkpoint, and its graph."""
    cfg = config(WITH_MASKS)
    model, path = seeded_model(cfg), tmp_path_factory.mktemp("resnet") / "model.pth"
    write_checkpoint(path, model.state_dict(), cfg, NAMES)
    return path, trace(WholeDetector(cfg, model).eval().requires_grad_(False), photo())


@pytest.fixture
def export_with_scores(resnet, outlined_shapes, tmp_path, monkeypatch):
    """Exports the seeded model, whose mask AP is said to be each of the given values in turn."""

    def call(*values):
        remaining = iter(values)

        def scores(validation, detector):
            if isinstance(value := next(remaining), BaseException):
                raise value
            return {"box AP": 50.0, "mask AP": value}

        monkeypatch.setattr(Validation, "scores", scores)
        monkeypatch.setattr("relation_rcnn.deployment.export_run.trace", lambda *_: resnet[1])
        monkeypatch.setattr("relation_rcnn.deployment.export_run.check_graph", lambda *_: 1)
        monkeypatch.setattr(int8_run, "milliseconds", lambda *_: [10.0, 9.9, 20.0])
        flags = "--weights", resnet[0], "--data", outlined_shapes, "--output", tmp_path / "m.onnx"
        return run("export", "--int8", *flags)

    return call


def test_the_file_has_the_printed_ap_and_nothing_else_is_left(
    trained, tmp_path, monkeypatch, capsys
):
    data = write_shapes(tmp_path / "data", counts=(8, 40), seed=1)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(logging.root, "handlers", [])
    output, weights = tmp_path / "out/model.onnx", trained / "model_final.pth"
    assert export(weights=weights, output=output, data=data, int8=True) == output
    assert logging.root.handlers == [] and list(output.parent.iterdir()) == [output]
    assert not [path for path in tmp_path.glob("temporary/**/*") if path.suffix == ".onnx"]
    rows = re.findall(r"^ *(?:float32|int8) +(\S+) +(\S+) +(\S+)$", capsys.readouterr().out, re.M)
    (before, large, _), (after, small, _) = np.array(rows, float)
    assert after >= before - 1.05 and after > 20 and small < large
    assert small == round(output.stat().st_size / 1e6, 1)
    scored = evaluate(weights=output, data=data, output=tmp_path / "eval")
    assert scored["bbox"]["AP"] == pytest.approx(after, abs=0.051)
    assert {node.domain for node in onnx.load(output).graph.node} == {""}


def test_a_resnets_trunk_runs_wholly_in_int8_and_cannot_saturate(resnet, tmp_path):
    model, image = resnet[1], photo()
    nodes = int8_nodes(model.graph)
    tensors = list({tensor for node in nodes for tensor in activations(node)})
    content = quantize(model, nodes, calibration.calibrate(model, tensors, [image]))
    onnx.checker.check_model(content)
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "run.onnx"), 3
    session = onnxruntime.InferenceSession(
        content.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    graph = onnx.load(tmp_path / "run.onnx").graph
    kinds = Counter(node.op_type for node in graph.node if node.name.startswith(TRUNK))
    assert kinds["QLinearConv"] == 76 and kinds["QLinearAdd"] == 19
    assert not {"Conv", "FusedConv", "Add", "Relu"} & set(kinds)
    writers = {node.output[0]: node.op_type for node in graph.node}
    layers = [node for node in graph.node if node.op_type == "QLinearConv"]
    sources = Counter(writers[node.input[0]] for node in layers if node.name.startswith(TRUNK))
    assert sources["Transpose"] + sources["QuantizeLinear"] == 1  # the image
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    assert max(np.abs(weights[node.input[3]].astype(int)).max() for node in layers) == 64
    stem = next(node for node in nodes if node.op_type == "Conv").input[1]
    exact = onnx.numpy_helper.to_array(next(w for w in model.graph.initializer if w.name == stem))
    stored = weights[layers[0].input[3]] * weights[layers[0].input[4]][:, None, None, None]
    np.testing.assert_allclose(stored, rounded_weights(exact), rtol=1e-5)
    for other in (image[:40], np.zeros((50, 70, 3), np.uint8)):
        boxes, _, _, masks = session.run(None, {"image": other})
        assert len(boxes) == len(masks) and np.isfinite(masks).all()


@pytest.mark.parametrize("side", [1, 3, 7])
def test_rounding_errors_cancel_on_a_flat_patch(side):
    weight = np.random.default_rng(side).normal(size=(6, 40, side, side)).astype(np.float32)
    weight[0] = 0
    rounded = rounded_weights(weight)
    assert not rounded[0].any()
    step = abs(weight[1:]).max(axis=(1, 2, 3), keepdims=True) / STEPS
    steps, errors = rounded[1:] / step, (rounded - weight)[1:] / step
    np.testing.assert_allclose(steps, steps.round(), atol=1e-4)
    np.testing.assert_allclose(abs(steps).max(axis=(1, 2, 3)), STEPS)
    assert abs(errors).max() < 1
    assert abs(errors.sum(axis=(2, 3) if side > 1 else 1)).max() <= 0.501


def test_fewer_layers_are_tried_until_the_mask_ap_holds_too(export_with_scores, tmp_path, capsys):
    assert export_with_scores(40.0, 38.9, 30.0, 39.1) == 0
    said = capsys.readouterr().out
    counts = list(map(int, re.findall(r"With (\d+) of", said)))
    assert len(counts) == 3 and counts[0] > counts[1] > counts[2] > 0
    assert "no faster than the float32 file" in said and "2.0 times as fast as the check" in said
    metadata = {each.key: each.value for each in onnx.load(tmp_path / "m.onnx").metadata_props}
    assert json.loads(metadata["class_names"]) == NAMES and "onnx.infer" not in metadata


@pytest.mark.parametrize(
    ("values", "status", "message"),
    [
        ([40.0, 38.0, float("nan")], 1, "so nothing was written"),
        ([0.5], 1, "too low to show"),
        ([40.0, KeyboardInterrupt()], 130, "Interrupted"),
    ],
)
def test_an_export_that_stops_leaves_the_old_file(
    export_with_scores, tmp_path, monkeypatch, capsys, values, status, message
):
    monkeypatch.setattr(int8_run, "ATTEMPTS", int8_run.ATTEMPTS[-2:])
    (tmp_path / "m.onnx").write_text("old")
    assert export_with_scores(*values) == status and message in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_data_that_cannot_check_the_file_is_refused(resnet, shapes, tmp_path):
    one_image = builders.build(
        tmp_path / "one", "coco", {"train": {"a.jpg": builders.VAL["c.jpg"]}}
    )
    for data, message in (
        (None, "needs --data"),
        (one_image, "Add a val split"),
        (builders.build(tmp_path / "pets", "coco"), "no class name in common"),
        (shapes, "cannot check the mask AP"),
    ):
        with pytest.raises(InputError, match=message):
            export(weights=resnet[0], output=tmp_path / "out/m.onnx", data=data, int8=True)
    assert not (tmp_path / "out").exists()


def test_calibration_takes_a_fixed_number_of_images_or_windows(shapes, monkeypatch):
    cfg = config({"DATASETS.ROOT": str(shapes), "DATASETS.TRAIN": (), "INPUT.TILE.SIDE": 64})
    splits = Datasets(cfg).train()

    def sides():
        records = calibration.calibration_records(splits, cfg.INPUT)
        return [len(image) for image in calibration.pixels_of(records)]

    monkeypatch.setattr(calibration, "IMAGES", 5)
    assert sides() == [96] * 5
    monkeypatch.setattr(calibration, "IMAGES", 20)
    assert sides() == [96] * 8
    cfg.INPUT.TILE.ENABLED = True
    assert sides() == sides() and len(sides()) == 20 and sides().count(64) > 10
