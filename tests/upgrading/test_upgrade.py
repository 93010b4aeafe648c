import copy
import json

import pytest
import torch
from detectron2.structures import Boxes, Instances
from relation_rcnn.upgrading.cache import CachedPredictions
from support import (
    CONFIGS,
    FPN,
    NARROW,
    STOCK,
    config,
    photo,
    random_boxes,
    run,
    save_as_zoo,
    seeded_model,
    write_shapes,
)
from torchvision.ops import box_iou

from relation_rcnn import Detector
from relation_rcnn.checkpoints.format import read_checkpoint, write_checkpoint
from relation_rcnn.layers.predictions import Predictions
from relation_rcnn.modeling import LearnedNMS
from relation_rcnn.paths import BUNDLED_MODEL, PORTABLE_NMS
from relation_rcnn.upgrading import fitting, upgrade_run


def results(folder):
    return json.loads((folder / "upgrade.json").read_text())


def simulated(seed):
    """Two to nine objects, five boxes on each. Rank says nothing of which box is a duplicate."""
    torch.manual_seed(seed)
    count = 2 + seed % 8
    truth = torch.tensor([10.0, 10, 70, 70]) + 90 * torch.arange(count)[:, None]
    boxes = truth.repeat_interleave(5, dim=0) + 1.5 * torch.randn(5 * count, 4)
    scores = (0.55 + 0.4 * torch.rand(count)).repeat_interleave(5) + 0.05 * torch.rand(5 * count)
    fields = boxes[:, None], scores[:, None], torch.randn(5 * count, 8), boxes + 2
    target = Instances((999, 999), gt_boxes=Boxes(truth), gt_classes=torch.zeros(count).long())
    return CachedPredictions({}, Predictions(*fields, torch.tensor([999.0, 999])), target)


@pytest.mark.parametrize("seed", range(3))
def test_the_fitted_network_does_not_collapse_to_ranking_alone(seed):
    start = LearnedNMS(feature_dim=8, pretrained=seed == 0)
    fitted = fitting.fit_to_detector(start, [simulated(i) for i in range(40)], steps=80, seed=seed)
    for _, predictions, target in map(simulated, range(100, 108)):
        found = fitted(predictions)
        assert int((found.scores > 0.5).sum()) == len(target)
        assert (box_iou(target.gt_boxes.tensor, found.boxes[: len(target)]).amax(dim=1) > 0.7).all()


def test_the_portable_weights_are_small_and_loaded_at_construction():
    assert PORTABLE_NMS.stat().st_size < 1e6
    for feature_dim in (8, 1024):
        state = LearnedNMS(feature_dim=feature_dim).portable_state()
        torch.testing.assert_close(state, torch.load(PORTABLE_NMS, weights_only=True))


def test_calibration_keeps_the_order():
    boxes = random_boxes(80)
    scene = Predictions(boxes[:, None], torch.rand(80, 2), torch.zeros(80, 8), boxes, boxes[0, 2:])
    raw, calibrated = (
        LearnedNMS(feature_dim=8, calibrate=c).eval().rescore(scene) for c in (False, True)
    )
    assert not torch.allclose(raw.scores, calibrated.scores)
    assert (calibrated.scores[raw.scores.argsort()].diff() >= 0).all()


def test_upgrade_gains_where_nms_is_poor_and_eval_agrees(real_data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(fitting, "MAX_VIEWS", 20)
    bundled, cfg = read_checkpoint(BUNDLED_MODEL), Detector().cfg
    cfg.merge_from_list(
        ["MODEL.POSTPROCESSOR.NAME", "NMS", "MODEL.ROI_HEADS.NMS_THRESH_TEST", 0.95]
    )
    cfg.INPUT.MIN_SIZE_TEST = 192
    weights = {k: v for k, v in bundled.weights.items() if "postprocessor" not in k}
    write_checkpoint(tmp_path / "given.pth", weights, cfg, bundled.class_names)
    data, out = ("--data", real_data / "coco"), tmp_path / "out"
    assert (
        run("upgrade", *data, "--weights", tmp_path / "given.pth", "--output", out, "--steps", 20)
        == 0
    )
    assert "Soft-NMS" in capsys.readouterr().out
    before, after = (results(out)[key]["bbox"]["AP"] for key in ("before", "after"))
    assert after > before + 2
    assert run("eval", *data, "--weights", out / "model_final.pth", "--output", tmp_path) == 0
    assert json.loads((tmp_path / "results.json").read_text())["bbox"]["AP"] == pytest.approx(
        after, abs=0.05
    )
    upgraded = read_checkpoint(str(out / "model_final.pth")).weights
    assert all(torch.equal(upgraded[key], value.float()) for key, value in weights.items())
    assert run("upgrade", *data, "--weights", tmp_path / "given.pth", "--output", out) == 1


def test_a_fit_that_does_harm_is_not_kept(trained, shapes, tmp_path, capsys, monkeypatch):
    def ruined(start, *args, **options):
        fitted = copy.deepcopy(start)
        fitted.network.classifier.weight.data.neg_()  # duplicates now outrank the best box
        fitted.network.decay_scale.data.neg_()
        fitted.network.classifier.bias.data.fill_(-8.0)
        return fitted

    monkeypatch.setattr(upgrade_run, "fit_to_detector", ruined)
    weights = trained / "model_final.pth"
    assert run("upgrade", "--data", shapes, "--weights", weights, "--output", tmp_path) == 0
    found = {name: result["bbox"]["AP"] for name, result in results(tmp_path).items()}
    assert found["fitted"] < found["before"] - 5 and found["after"] == found["before"] > 30
    assert "No gain" in capsys.readouterr().out
    kept = read_checkpoint(str(tmp_path / "model_final.pth")).weights
    torch.testing.assert_close(kept, read_checkpoint(str(weights)).weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "family, task", [("mask", "segm"), ("keypoint", "keypoints"), ("cascade", "segm")]
)
def test_the_family_upgrades_and_is_no_worse_at_any_task(tmp_path, family, task):
    data = write_shapes(tmp_path / "data", (2, 2), classes=("person",), outlines=True)
    heads = {"MODEL.ROI_HEADS.NAME": "CascadeROIHeads"} if family == "cascade" else {}
    settings, file = (
        STOCK | heads | {"MODEL.ROI_HEADS.NUM_CLASSES": 1},
        CONFIGS / f"relation_{family}_fpn.yaml",
    )
    weights = save_as_zoo(seeded_model(config(settings, file)), tmp_path / "stock.pkl")
    flags = "--data", data, "--weights", weights, "--config-file", file, "--output", tmp_path
    assert run("upgrade", *flags, "--steps", 2, NARROW | settings) == 0
    assert results(tmp_path)["after"][task]["AP"] >= results(tmp_path)["before"][task]["AP"]
    assert len(Detector(tmp_path / "model_final.pth")(photo())["instances"])


def test_the_learned_nms_trains_alone_on_a_frozen_detector(shapes, tmp_path):
    settings = {"MODEL.ROI_HEADS.NUM_CLASSES": 2}
    stock = seeded_model(config(STOCK | settings))
    flags = "--config-file", FPN, "--weights", save_as_zoo(stock, tmp_path / "stock.pkl")
    frozen = NARROW | {"SOLVER.FREEZE_DETECTOR": True, "SOLVER.MAX_ITER": 3}
    assert run("train", "--data", shapes, *flags, "--output", tmp_path, frozen) == 0
    weights = read_checkpoint(str(tmp_path / "model_final.pth")).weights
    assert all(torch.equal(weights[key], value) for key, value in stock.state_dict().items())
    assert weights["roi_heads.postprocessor.network.local_cues.weight"].any()
