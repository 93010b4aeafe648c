import os
import pickle

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.engine import DefaultPredictor
from detectron2.modeling import build_model
from support import (
    FPN,
    NARROW,
    STOCK,
    TINY,
    assert_same_detections,
    config,
    photo,
    save_as_zoo,
    seeded_model,
    words,
)

from relation_rcnn import Detector, InputError
from relation_rcnn.checkpoints.format import read_checkpoint, write_checkpoint
from relation_rcnn.checkpoints.weights import load_for_training


@pytest.fixture
def saved(tmp_path):
    """Saves a model of three classes, after `edit` has changed the file's content."""

    def save(edit=lambda data: None):
        path = tmp_path / "model.pth"
        write_checkpoint(path, seeded_model(config()).state_dict(), config(), ["a", "b", "ç"])
        data = torch.load(path, weights_only=True)
        edit(data)
        torch.save(data, path)
        return path

    return save


def without(part):
    return lambda data: data.update(model={k: v for k, v in data["model"].items() if part not in k})


def test_a_checkpoint_describes_itself_and_loads_in_stock_detectron2(saved):
    detector = Detector(saved())
    assert detector.class_names == ["a", "b", "ç"]
    stock_way = DefaultPredictor(config({"MODEL.WEIGHTS": str(saved())}))
    assert_same_detections(detector(photo())["instances"], stock_way(photo())["instances"])


@pytest.mark.parametrize("form", ["pkl", "pth"])
def test_stock_weights_work_under_the_relation_config(tmp_path, form):
    stock = seeded_model(config(STOCK | {"MODEL.ROI_HEADS.NUM_CLASSES": 80}))
    path = save_as_zoo(stock, tmp_path / "model.pkl")
    if form == "pth":
        DetectionCheckpointer(stock, str(tmp_path)).save("model", best=np.float64(1))
        path = tmp_path / "model.pth"
    detector = Detector(path, FPN, opts=words(NARROW))
    assert detector.class_names[:2] == (["person", "bicycle"] if form == "pkl" else ["0", "1"])
    plain = DefaultPredictor(
        config(
            {
                "MODEL.ROI_HEADS.NUM_CLASSES": 80,
                "MODEL.WEIGHTS": save_as_zoo(stock, tmp_path / "z.pkl"),
            }
        )
    )
    assert_same_detections(detector(photo())["instances"], plain(photo())["instances"])


def test_the_wrong_number_of_classes_is_an_error_and_names_mend_it(tmp_path):
    path = save_as_zoo(seeded_model(config(STOCK)), tmp_path / "model.pkl")
    with pytest.raises(InputError, match="(?s)cls_score.*It has 3 classes"):
        Detector(path, FPN, opts=words(NARROW))
    with pytest.raises(InputError, match="3 classes.*2 class names"):
        Detector(path, FPN, opts=words(NARROW), class_names=["a", "b"])
    assert Detector(path, opts=words(NARROW), class_names=list("xyz")).class_names == list("xyz")


@pytest.mark.parametrize("part", ["box_head.fc2", "relations.0.0.key", "network.classifier"])
def test_a_layer_left_random_is_named(saved, part):
    with pytest.raises(InputError, match=part):
        Detector(saved(without(part)))


@pytest.mark.parametrize("part", ["relations.1.0.", "postprocessor"])
def test_a_wholly_absent_part_keeps_its_safe_start(saved, part):
    assert len(Detector(saved(without(part)))(photo())["instances"])


def test_trained_relations_are_not_dropped_silently(saved):
    with pytest.raises(InputError, match="not in the model.*relations"):
        Detector(saved(), opts=["MODEL.ROI_BOX_HEAD.NAME", "FastRCNNConvFCHead"])


def test_no_weights_is_an_error():
    with pytest.raises(InputError, match="pass --weights"):
        Detector(config_file=TINY, opts=["MODEL.WEIGHTS", ""])


def test_a_newer_format_is_refused(saved):
    with pytest.raises(InputError, match="format version 99"):
        Detector(saved(lambda data: data.update(format_version=99)))


def test_fine_tuning_keeps_the_rows_of_shared_classes(saved, caplog):
    checkpoint = read_checkpoint(str(saved()))
    model = build_model(config({"MODEL.ROI_HEADS.NUM_CLASSES": 2}))
    with caplog.at_level("INFO"):
        load_for_training(model, checkpoint, ["new", "b"])
    new, old = model.roi_heads.box_predictor, checkpoint.weights
    assert torch.equal(
        new.cls_score.weight[1:], old["roi_heads.box_predictor.cls_score.weight"][[1, 3]]
    )
    assert torch.equal(
        new.bbox_pred.weight[4:], old["roi_heads.box_predictor.bbox_pred.weight"][4:8]
    )
    assert "New classes: new" in caplog.text


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["model.pth", "model.pkl"])
def test_opening_a_checkpoint_runs_no_code(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        (torch.save if name.endswith("pth") else pickle.dump)(
            {"model": Payload(tmp_path / "ran")}, file
        )
    with pytest.raises(InputError, match="could run code"):
        Detector(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_opening_a_config_runs_no_code(saved, tmp_path):
    text = f"SEED: !!python/object/apply:os.mkdir ['{tmp_path}/ran']"
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match="bad.yaml"):
        Detector(saved(), tmp_path / "bad.yaml")
    with pytest.raises(InputError, match="model.pth"):
        Detector(saved(lambda data: data.update(config=text)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("keep", [0, 100, 5000])
def test_a_cut_file_is_named(saved, keep):
    path = saved()
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match="model.pth: it is damaged"):
        Detector(path)


def test_a_failed_write_leaves_the_old_checkpoint(saved):
    path = saved()
    before = path.read_bytes()
    with pytest.raises((pickle.PicklingError, AttributeError)):
        write_checkpoint(path, {}, config(), [], unsaveable=lambda: None)
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]
