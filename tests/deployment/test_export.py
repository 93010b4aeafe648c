import json

import cv2
import numpy as np
import onnx
import pytest
from support import CONFIGS, PHOTOS, assert_same_detections, config, photo, run, seeded_model

from relation_rcnn import Detector, InputError, export
from relation_rcnn.checkpoints.format import write_checkpoint


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    assert export(output=path) == path
    return path


def test_the_file_is_standard_and_describes_itself(exported, detector):
    model = onnx.load(exported)
    assert {node.domain for node in model.graph.node} == {""} and not model.functions
    assert [(opset.domain, opset.version) for opset in model.opset_import] == [("", 18)]
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert json.loads(metadata["class_names"]) == detector.class_names
    assert json.loads(metadata["preprocessing"])["short_side"] == detector.cfg.INPUT.MIN_SIZE_TEST
    assert Detector(exported).cfg.INPUT.MIN_SIZE_TRAIN == detector.cfg.INPUT.MIN_SIZE_TRAIN
    assert str(model.graph.node).count('op_type: "NonMaxSuppression"') == 1  # the RPN's


IMAGES = {
    "photo": lambda: photo("cat"),
    "empty": lambda: np.full((200, 300, 3), 127, np.uint8),
    "small": lambda: cv2.resize(photo(), (24, 20), interpolation=cv2.INTER_AREA),
    "wide": lambda: np.hstack([photo()] * 6),
    "sliver": lambda: photo()[:2],
}


@pytest.mark.parametrize("name", IMAGES)
def test_it_agrees_with_pytorch(exported, detector, name):
    found, expected = (d(IMAGES[name]())["instances"] for d in (Detector(exported), detector))
    found, expected = found[found.scores > 0.3], expected[expected.scores > 0.3]
    assert len(found) == len(expected)
    if len(expected):
        assert_same_detections(found, expected, tolerance=0.05)


def test_predict_and_eval_take_the_file(exported, tmp_path, real_data):
    assert run("predict", PHOTOS / "cat.jpg", "--weights", exported, "--output", tmp_path) == 0
    assert json.loads((tmp_path / "detections.json").read_text())[0]["class_name"] == "cat"
    assert (
        run("eval", "--data", real_data / "coco", "--weights", exported, "--output", tmp_path) == 0
    )
    assert json.loads((tmp_path / "results.json").read_text())["bbox"]["AP-person"] > 10


@pytest.mark.parametrize("name", ["relation_fpn.yaml", "relation_cascade_fpn.yaml"])
def test_resnet_models_export(tmp_path, name):
    cfg = config({"TEST.DETECTIONS_PER_IMAGE": 20}, CONFIGS / name)
    write_checkpoint(tmp_path / "m.pth", seeded_model(cfg).state_dict(), cfg, list("abc"))
    assert run("export", "--weights", tmp_path / "m.pth", "--output", tmp_path / "m.onnx") == 0
    assert len(Detector(tmp_path / "m.onnx")(photo())["instances"])


def test_refusals_say_what_to_set(exported, tmp_path, capsys):
    soft = {"MODEL.POSTPROCESSOR.NAME": "SoftNMS"}
    assert run("export", "--output", tmp_path / "m.onnx", soft) == 1
    assert "POSTPROCESSOR.NAME NMS" in capsys.readouterr().err and not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="pass it to `export`"):
        Detector(exported, opts=["INPUT.MIN_SIZE_TEST", 100])
    (tmp_path / "m.onnx").write_bytes(exported.read_bytes()[:999])
    with pytest.raises(InputError, match="m.onnx is damaged"):
        Detector(tmp_path / "m.onnx")
