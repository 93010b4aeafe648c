"""Weights from elsewhere: the model zoo's, a bare backbone's and a LazyConfig run's."""

import json
import os

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.utils.file_io import Detectron2Handler
from omegaconf import DictConfig, ListConfig
from support import FPN, NARROW, PHOTOS, STOCK, config, run, save_as_zoo, seeded_model, words

from relation_rcnn import Detector, InputError
from relation_rcnn.checkpoints.format import read_checkpoint
from relation_rcnn.checkpoints.settings import Settings
from relation_rcnn.checkpoints.weights import load_for_training
from relation_rcnn.paths import COCO_MODEL


def test_coco_names_the_zoos_r50_with_its_config_and_classes(tmp_path, monkeypatch):
    monkeypatch.setattr(Detectron2Handler, "S3_DETECTRON2_PREFIX", f"{tmp_path}/zoo/")
    stand_in = tmp_path / "zoo" / COCO_MODEL.removeprefix("detectron2://")
    stand_in.parent.mkdir(parents=True)
    save_as_zoo(seeded_model(config(STOCK | {"MODEL.ROI_HEADS.NUM_CLASSES": 80})), stand_in)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "coco").mkdir()  # as a dataset's folder is often called

    detector = Detector("coco", opts=words(NARROW))
    assert (len(detector.class_names), detector.class_names[15]) == (80, "cat")
    assert detector.cfg.MODEL.WEIGHTS == COCO_MODEL == Settings(FPN).cfg.MODEL.WEIGHTS
    flags = "--weights", "coco", "--confidence-threshold", 0.05
    assert run("predict", PHOTOS / "cat.jpg", *flags, NARROW) == 0
    found = json.loads((tmp_path / "output/predict/detections.json").read_text())
    assert found and {each["class_name"] for each in found} <= set(detector.class_names)
    training = Settings.for_training(None, "coco", ["OUTPUT_DIR", "run"], resume=False)
    assert training.cfg.MODEL.BACKBONE.NAME == "build_resnet_fpn_backbone"


def test_matching_heuristics_find_a_bare_backbones_layers(tmp_path):
    trunk = seeded_model(config()).backbone.bottom_up.state_dict()
    torch.save({"model": trunk}, tmp_path / "trunk.pth")
    model = build_model(config())
    with pytest.raises(InputError, match="another backbone"):
        load_for_training(model, read_checkpoint(f"{tmp_path}/trunk.pth?matching_heuristics=False"))
    name = f"{tmp_path}/trunk.pth?matching_heuristics=True"
    settings = Settings.for_weights(FPN, name)
    load_for_training(model, settings.checkpoint)
    loaded = model.backbone.bottom_up.state_dict()
    assert all(torch.equal(loaded[key], value) for key, value in trunk.items())
    assert name == settings.cfg.MODEL.WEIGHTS


def test_omegaconf_values_in_an_optimizers_state_load_as_plain_ones(tmp_path):
    layer = torch.nn.Linear(1, 1)
    state = torch.optim.AdamW(layer.parameters()).state_dict()
    betas = ListConfig([0.8, 0.9], flags={"allow_objects": True})  # as `instantiate` makes it
    notes = DictConfig({"sizes": [1, [2]], "home": "${oc.env:HOME}"})
    state["param_groups"][0] |= {"betas": betas, "notes": notes}
    torch.save({"model": layer.state_dict(), "optimizer": state}, tmp_path / "model.pth")

    optimizer = torch.optim.AdamW(layer.parameters())
    optimizer.load_state_dict(read_checkpoint(str(tmp_path / "model.pth")).extra["optimizer"])
    (group,) = optimizer.param_groups
    assert type(group["betas"]) is list and group["betas"] == [0.8, 0.9]
    assert group["notes"] == {"sizes": [1, [2]], "home": "${oc.env:HOME}"}

    betas.append(os.getcwd)
    torch.save({"model": layer.state_dict(), "optimizer": state}, tmp_path / "model.pth")
    with pytest.raises(InputError, match="getcwd, and loading that could run code"):
        read_checkpoint(str(tmp_path / "model.pth"))
