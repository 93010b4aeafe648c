import copy
import json

import pytest
import torch
from detectron2.structures import Boxes, Instances
from support import (
    CONFIGS,
    FPN,
    NARROW,
    STOCK,
    config,
    photo,
    results_in,
    run,
    save_as_zoo,
    seeded_model,
    write_shapes,
)
from torchvision.ops import box_iou

from relation_rcnn import Detector
from relation_rcnn.checkpoints.format import read_checkpoint
from relation_rcnn.layers.predictions import Predictions
from relation_rcnn.modeling import LearnedNMS
from relation_rcnn.paths import PORTABLE_NMS
from relation_rcnn.seeding import seeded
from relation_rcnn.upgrading import learned_parts, refiner_fitting
from relation_rcnn.upgrading.frozen_detector import CachedPredictions
from relation_rcnn.upgrading.nms_fitting import fit_learned_nms

PARTS = ("roi_heads.refiner.", "roi_heads.postprocessor.")


def box_aps(folder):
    results = json.loads((folder / "upgrade.json").read_text())
    return {name: result["bbox"]["AP"] for name, result in results.items()}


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
    start, cache = LearnedNMS(feature_dim=8, pretrained=seed == 0), [*map(simulated, range(40))]
    with seeded(seed):
        fitted = fit_learned_nms(start, cache, 80)
    for _, predictions, target, _ in map(simulated, range(100, 108)):
        found = fitted(predictions)
        assert int((found.scores > 0.5).sum()) == len(target)
        assert (box_iou(target.gt_boxes.tensor, found.boxes[: len(target)]).amax(dim=1) > 0.7).all()


def test_the_portable_weights_are_small_and_loaded_at_construction():
    assert PORTABLE_NMS.stat().st_size < 1e6
    for feature_dim in (8, 1024):
        state = LearnedNMS(feature_dim=feature_dim).portable_state()
        torch.testing.assert_close(state, torch.load(PORTABLE_NMS, weights_only=True))


def test_calibration_follows_the_held_out_images_and_keeps_the_order():
    cache = [*map(simulated, range(40))]
    learned, first = LearnedNMS(feature_dim=8).eval(), cache[5].predictions
    before = learned.rescore(first).scores
    half = [image.target[::2] for image in cache]  # every other confident box is now wrong
    learned.calibrate([image.predictions for image in cache], half)
    after = learned.rescore(first).scores
    assert after[before > 0.5].mean() < before[before > 0.5].mean() - 0.05
    assert (after[before.argsort()].diff() >= 0).all()


@pytest.fixture(scope="module")
def loose(trained, tmp_path_factory):
    """A detector with NMS and no refiner, whose boxes are all a tenth too wide and too tall."""
    data = torch.load(trained / "model_final.pth", weights_only=True)
    data["model"] = {k: v for k, v in data["model"].items() if not k.startswith(PARTS)}
    data["model"]["roi_heads.box_predictor.bbox_pred.bias"][2:] += 0.5
    path = tmp_path_factory.mktemp("loose") / "given.pth"
    torch.save(data, path)
    return path


def test_upgrade_mends_loose_boxes_and_eval_agrees(loose, shapes, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(refiner_fitting, "MAX_CROP_BYTES", 2**23)  # so that it takes several rounds
    flags = "--data", shapes, "--weights", loose, "--output", tmp_path / "out"
    assert run("upgrade", *flags, "--steps", 40) == 0
    assert "Kept the refiner" in capsys.readouterr().out
    found = box_aps(tmp_path / "out")
    assert found["after"] >= found["refiner"] > found["soft_nms"] + 8
    upgraded = tmp_path / "out/model_final.pth"
    assert run("eval", "--data", shapes, "--weights", upgraded, "--output", tmp_path / "eval") == 0
    scores = (results_in(tmp_path / folder)["bbox"]["AP"] for folder in ("eval", "out"))
    assert next(scores) == pytest.approx(next(scores), abs=0.05)
    weights, given = (read_checkpoint(str(path)).weights for path in (upgraded, loose))
    assert all(torch.equal(weights[key], value) for key, value in given.items())
    assert run("upgrade", *flags) == 1


def test_a_fit_that_does_harm_is_not_kept(trained, shapes, tmp_path, capsys, monkeypatch):
    def ruined_refiner(refiner, *args):
        refiner.fitted.fill_(1)
        refiner.network.predictor.bias.data[[0, 13]] = 50.0  # moves two edges as far as they go

    def ruined_nms(start, *args):
        fitted = copy.deepcopy(start)
        fitted.network.classifier.weight.data.neg_()  # duplicates now outrank the best box
        fitted.network.decay_scale.data.neg_()
        fitted.network.classifier.bias.data.fill_(-8.0)
        return fitted

    monkeypatch.setattr(learned_parts, "fit_refiner", ruined_refiner)
    monkeypatch.setattr(learned_parts, "fit_learned_nms", ruined_nms)
    weights = trained / "model_final.pth"
    assert run("upgrade", "--data", shapes, "--weights", weights, "--output", tmp_path) == 0
    found = box_aps(tmp_path)
    assert max(found["refiner"], found["fitted"]) < found["before"] - 5
    assert found["after"] == found["before"] > 30
    assert capsys.readouterr().out.count("No gain") == 2
    kept = read_checkpoint(str(tmp_path / "model_final.pth")).weights
    torch.testing.assert_close(kept, read_checkpoint(str(weights)).weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "family, task", [("mask", "segm"), ("keypoint", "keypoints"), ("cascade", "segm")]
)
def test_stock_weights_of_the_family_upgrade(tmp_path, family, task):
    data = write_shapes(tmp_path / "data", (2, 2), classes=("person",), outlines=True)
    heads = {"MODEL.ROI_HEADS.NAME": "CascadeROIHeads"} if family == "cascade" else {}
    settings = STOCK | heads | {"MODEL.ROI_HEADS.NUM_CLASSES": 1, "TEST.DETECTIONS_PER_IMAGE": 10}
    file = CONFIGS / f"relation_{family}_fpn.yaml"
    weights = save_as_zoo(seeded_model(config(settings, file)), tmp_path / "stock.pkl")
    settings["MODEL.REFINER.ENABLED"] = True
    flags = "--data", data, "--weights", weights, "--config-file", file, "--output", tmp_path
    assert run("upgrade", *flags, "--steps", 2, NARROW | settings) == 0
    results = json.loads((tmp_path / "upgrade.json").read_text())
    assert results["after"][task]["AP"] >= results["before"][task]["AP"] and "refiner" in results
    assert len(Detector(tmp_path / "model_final.pth")(photo())["instances"])


def test_the_learned_nms_trains_alone_on_a_frozen_detector(shapes, tmp_path):
    settings = {"MODEL.ROI_HEADS.NUM_CLASSES": 2}
    stock = seeded_model(config(STOCK | settings))
    flags = "--config-file", FPN, "--weights", save_as_zoo(stock, tmp_path / "stock.pkl")
    frozen = {"SOLVER.FREEZE_DETECTOR": True, "SOLVER.MAX_ITER": 3, "MODEL.REFINER.ENABLED": False}
    assert run("train", "--data", shapes, *flags, "--output", tmp_path, NARROW | frozen) == 0
    weights = read_checkpoint(str(tmp_path / "model_final.pth")).weights
    assert all(torch.equal(weights[key], value) for key, value in stock.state_dict().items())
    assert weights["roi_heads.postprocessor.network.local_cues.weight"].any()
