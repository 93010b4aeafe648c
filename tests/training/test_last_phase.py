"""`train` ends by fitting the refiner and the learned NMS to the finished detector."""

import copy

import torch
from support import SMALL_INPUT, results_in, run

from relation_rcnn.training import trainer
from relation_rcnn.upgrading import learned_parts

FITTED = "roi_heads.refiner.fitted"
NMS = "roi_heads.postprocessor."


def load(path):
    return torch.load(path, weights_only=True)


def test_a_run_stopped_in_its_last_phase_resumes_there(shapes, tmp_path, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "fit_last_phase", interrupt)
        assert (
            run("train", "--data", shapes, "--output", tmp_path, "--epochs", 6, SMALL_INPUT) == 130
        )
    before = load(tmp_path / "model_final.pth")
    assert not before["model"][FITTED]

    def useless_fit(start, *args):
        fitted = copy.deepcopy(start)
        fitted.network.classifier.weight.data.neg_()  # duplicates now outrank the best box
        fitted.network.decay_scale.data.neg_()
        return fitted

    monkeypatch.setattr(learned_parts, "fit_learned_nms", useless_fit)
    assert run("train", "--output", tmp_path, "--resume") == 0
    after = load(tmp_path / "model_final.pth")
    assert after["model"][FITTED] and load(tmp_path / "model_best.pth")["model"][FITTED]
    assert after["iteration"] == before["iteration"] == 23
    assert results_in(tmp_path)["bbox"]["AP"] > before["trainer"]["hooks"]["Validation"]["best"] + 3
    for name, value in before["model"].items():
        assert ".refiner." in name or ".postprocessor." in name or value.equal(after["model"][name])

    # The learned NMS whose fit did not gain is still calibrated, and its classes are rivals.
    old, new = (weights["model"] for weights in (before, after))
    assert new[NMS + "network.classifier.weight"].equal(old[NMS + "network.classifier.weight"])
    assert not new[NMS + "calibration"].equal(old[NMS + "calibration"])
    assert new[NMS + "network.rivals.exclusive"]
