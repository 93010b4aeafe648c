"""The refiner in each kind of model. tests/upgrading has its fitting."""

import copy

import pytest
import torch
from support import (
    CONFIGS,
    assert_same_detections,
    config,
    example,
    losses_of,
    photo,
    run,
    seeded_model,
)

from relation_rcnn import Detector
from relation_rcnn.checkpoints.format import write_checkpoint

NMS = {"MODEL.POSTPROCESSOR.NAME": "NMS", "TEST.DETECTIONS_PER_IMAGE": 10}


def with_fitted_refiner(cfg):
    model = seeded_model(cfg)
    model.roi_heads.refiner.load_pretrained()
    model.roi_heads.refiner.fitted.fill_(1)
    return model


def detect(cfg, model):
    return Detector.from_model(cfg, copy.deepcopy(model), list("abc"))(photo())["instances"]


def test_a_checkpoint_with_no_refiner_detects_as_before(tmp_path):
    cfg = config({"MODEL.REFINER.ENABLED": False})
    write_checkpoint(tmp_path / "m.pth", seeded_model(cfg).state_dict(), cfg, list("abc"))
    off, on = (
        Detector(tmp_path / "m.pth", opts=["MODEL.REFINER.ENABLED", v]) for v in (False, True)
    )
    assert_same_detections(off(photo())["instances"], on(photo())["instances"], 1e-6)


@pytest.mark.parametrize(
    "family, settings",
    [
        ("fpn", {}),
        ("fpn", {"TEST.AUG.ENABLED": True, "TEST.AUG.MIN_SIZES": (96,)}),
        ("mask_fpn", NMS),
        ("keypoint_fpn", NMS),
        ("cascade_fpn", NMS),
    ],
)
def test_it_moves_the_boxes_of_each_kind_of_model(family, settings):
    cfg = config(settings, CONFIGS / f"relation_{family}.yaml")
    before, after = detect(cfg, seeded_model(cfg)), detect(cfg, with_fitted_refiner(cfg))
    assert after.get_fields().keys() == before.get_fields().keys()
    assert torch.cdist(after.pred_boxes.tensor[:3], before.pred_boxes.tensor).min() > 0.1
    assert after.pred_boxes.tensor.min() >= 0 and after.pred_boxes.tensor.max() <= 512


def test_the_fast_model_a_batch_and_the_export_agree_with_the_plain_one(tmp_path):
    cfg = config()
    model = with_fitted_refiner(cfg)
    rivals = model.roi_heads.postprocessor.network.rivals
    rivals.begin_fitting([])
    rivals.cues.weight.normal_(std=0.1)
    write_checkpoint(tmp_path / "m.pth", model.state_dict(), cfg, list("abc"))
    fast, image = Detector(tmp_path / "m.pth"), photo()[:96, :96]
    with torch.no_grad():
        _, plain = model([example(size=(96, 96)), fast.backend.prepare(image)])
    assert_same_detections(fast(image)["instances"], plain["instances"])
    assert run("export", "--weights", tmp_path / "m.pth", "--output", tmp_path / "m.onnx") == 0
    assert_same_detections(Detector(tmp_path / "m.onnx")(image)["instances"], plain["instances"])


def test_training_the_detector_undoes_the_fit():
    model = with_fitted_refiner(config())
    rivals = model.roi_heads.postprocessor.network.rivals
    rivals.begin_fitting([])
    losses_of(model.requires_grad_(False), [example()])
    assert model.roi_heads.refiner.fitted and rivals.exclusive
    losses_of(model.requires_grad_(True), [example()])
    assert not model.roi_heads.refiner.fitted and not rivals.exclusive
