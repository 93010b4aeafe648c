"""The proposal filter: what it drops, how it is fitted, and when its fit is undone."""

from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from support import ROOT, SMALL_INPUT, TINY, photo, run

from relation_rcnn import Detector
from relation_rcnn.checkpoints.building import load_model
from relation_rcnn.checkpoints.format import read_checkpoint
from relation_rcnn.checkpoints.settings import Settings
from relation_rcnn.layers.predictions import Predictions
from relation_rcnn.layers.proposal_filter import BLOCK, ProposalFilter
from relation_rcnn.upgrading import filter_fitting, learned_parts
from relation_rcnn.upgrading.frozen_detector import FrozenDetector, View

THRESHOLD = "roi_heads.proposal_filter.threshold"


def threshold_in(folder):
    return float(read_checkpoint(str(folder / "model_final.pth")).weights[THRESHOLD])


def proposals_seen(image, *opts, **options):
    detector, seen = Detector(opts=["MODEL.PRECISION", "float32", *opts], **options), []
    head = detector.backend.model.roi_heads.box_head
    head.register_forward_hook(lambda _, inputs, features: seen.append(len(features)))
    return detector(image)["instances"], seen[0]


def test_the_bundled_model_looks_at_few_proposals_in_an_empty_image():
    assert proposals_seen(np.full((480, 640, 3), 128, np.uint8))[1] == BLOCK
    found, count = proposals_seen(photo("cat"))
    whole, every = proposals_seen(photo("cat"), "MODEL.ROI_HEADS.FILTER_PROPOSALS", False)
    assert count < every == 256
    assert found.pred_classes[0] == whole.pred_classes[0]
    assert found.scores[0].item() == pytest.approx(whole.scores[0].item(), abs=0.1)


@pytest.mark.parametrize("seed", range(20))
def test_it_keeps_all_above_the_threshold_and_then_the_next_best(seed):
    torch.manual_seed(seed)
    logits, module = 3 * torch.randn(seed * 11) - 3, ProposalFilter()
    module.threshold.fill_(torch.rand(()) / 2)
    kept, above = module(logits), int((logits.sigmoid() > module.threshold).sum())
    assert logits[kept].equal(logits.sort(descending=True).values[: len(kept)])
    assert above <= len(kept) <= above + BLOCK
    assert len(kept) == len(logits) or (len(kept) and len(kept) % BLOCK == 0)


def scene(*objectness, same_place):
    """Sure detections, the last of which wins, with these proposals."""
    count = len(objectness)
    boxes = torch.tensor([0.0, 0, 9, 9]) + (0 if same_place else 20) * torch.arange(count)[:, None]
    fields = boxes[:, None], torch.full((count, 1), 0.9), torch.zeros(count, 1), boxes
    rows = Predictions(*fields, boxes[-1, 2:], objectness=torch.tensor(objectness).logit())
    return rows, rows.at(torch.tensor([count - 1]), torch.tensor([0]))


def test_the_estimate_spares_objects_that_only_a_weak_proposal_finds():
    replaceable, alone = (scene(0.4, 0.02, same_place=same) for same in (True, False))
    assert filter_fitting.highest_threshold([replaceable] * 300) == pytest.approx(0.4)
    assert filter_fitting.highest_threshold([replaceable] * 290 + [alone] * 10) == pytest.approx(
        0.02
    )
    assert filter_fitting.highest_threshold([replaceable] * 50) == 0  # too few to tell
    assert filter_fitting.highest_threshold([]) == 0


def test_filtering_a_stock_heads_cache_gives_what_the_detector_does():
    opts = ["MODEL.DEVICE", "cpu", "MODEL.PRECISION", "float32"]
    cfg, model, names = load_model(Settings.for_weights(None, None, opts))
    head = model.roi_heads.box_head
    for weight in (*head.relations.parameters(), *head.contrast.parameters()):
        weight.data.zero_()
    detector, (height, width, _) = FrozenDetector(cfg, model, names), photo("astronaut").shape
    path = ROOT / "demo/images/astronaut.jpg"
    views = [View({"file_name": path, "height": height, "width": width, "annotations": []})]
    detector.use_refiner(None)
    detector.use_filter(0)
    whole, counts = detector.cache(views, ""), set()
    for threshold in (0.001, 0.02, 0.5):
        detector.use_filter(threshold)
        (found,) = filter_fitting.filtered(whole, threshold)
        (expected,) = detector.cache(views, "")
        torch.testing.assert_close(found.predictions, expected.predictions, atol=0.01, rtol=0)
        counts.add(len(found.predictions.scores))
    assert len(counts) > 1


@pytest.mark.parametrize(
    ("highest_safe", "misled", "expected", "runs"),
    [(0.015, False, 0.0125, 2), (0.01, False, 0, 1), (0.015, True, 0.0125, 7), (0.01, True, 0, 8)],
)
def test_upgrade_lowers_a_threshold_that_loses_ap(
    trained, shapes, tmp_path, monkeypatch, highest_safe, misled, expected, runs
):
    """The detector runs again only where the cached predictions show no loss, and it decides."""
    if misled:
        monkeypatch.setattr(learned_parts, "filtered", lambda cache, threshold: cache)
    monkeypatch.setattr(learned_parts, "highest_threshold", lambda images: 0.4)
    monkeypatch.setattr(learned_parts.PartFitter, "fit_refiner", lambda self: None)
    monkeypatch.setattr(learned_parts.PartFitter, "fit_learned_nms", lambda self: None)
    monkeypatch.setattr(
        ProposalFilter,
        "count",
        lambda self, logits: 1 if self.threshold > highest_safe else len(logits),
    )
    flags = "--data", shapes, "--weights", trained / "model_final.pth"
    with patch.object(
        FrozenDetector, "cache", autospec=True, side_effect=FrozenDetector.cache
    ) as spy:
        assert run("upgrade", *flags, "--output", tmp_path) == 0
    assert threshold_in(tmp_path) == pytest.approx(expected)
    assert spy.call_count == runs


def test_a_second_upgrade_mends_a_threshold_that_no_longer_suits(
    trained, shapes, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(learned_parts.PartFitter, "fit_refiner", lambda self: None)
    monkeypatch.setattr(learned_parts.PartFitter, "fit_learned_nms", lambda self: None)
    monkeypatch.setattr(
        ProposalFilter, "count", lambda self, logits: 1 if self.threshold > 0.15 else len(logits)
    )
    content = torch.load(trained / "model_final.pth", weights_only=True)
    content["model"][THRESHOLD].fill_(0.4)
    torch.save(content, tmp_path / "given.pth")
    flags = "--data", shapes, "--weights", tmp_path / "given.pth"
    assert run("upgrade", *flags, "--output", tmp_path / "again") == 0
    assert threshold_in(tmp_path / "again") == 0
    assert "filter keeps every proposal" in "".join(capsys.readouterr())


def test_train_ends_by_fitting_it(trained, shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(learned_parts, "highest_threshold", lambda images: 1e-6)
    settings = SMALL_INPUT | {"SOLVER.MAX_ITER": 1}
    flags = "--data", shapes, "--weights", trained / "model_final.pth"
    assert run("train", *flags, "--output", tmp_path, settings) == 0
    assert threshold_in(tmp_path) == pytest.approx(1e-6)


def test_a_config_from_before_the_filter_keeps_every_proposal(tmp_path):
    earlier = tmp_path / "earlier.yaml"
    earlier.write_text(Path(TINY).read_text().replace("    FILTER_PROPOSALS: True\n", ""))
    assert proposals_seen(photo("cat"), config_file=earlier)[1] == 256


def test_training_undoes_the_fit(shapes, tmp_path):
    assert Detector().backend.model.roi_heads.proposal_filter.threshold > 0
    settings = SMALL_INPUT | {"SOLVER.MAX_ITER": 1, "MODEL.REFINER.ENABLED": False}
    assert run("train", "--data", shapes, "--output", tmp_path, settings) == 0
    assert threshold_in(tmp_path) == 0
