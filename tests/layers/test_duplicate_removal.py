import numpy as np
import pytest
import torch
from support import ROOT, random_boxes
from torchvision.ops import box_iou

from benchmarks import authors
from relation_rcnn.layers import DuplicateRemoval, OverlapNetwork
from relation_rcnn.layers.candidates import best_of_each_class, best_of_image
from relation_rcnn.layers.nms import overlap_cues
from relation_rcnn.layers.nms.targets import duplicate_targets
from relation_rcnn.layers.predictions import Predictions

THRESHOLDS = torch.tensor([0.5, 0.6, 0.7, 0.8, 0.9])


def scene(count=60, classes=3, seed=0, dtype=torch.float32):
    torch.manual_seed(seed)
    boxes = random_boxes(count, seed)
    fields = boxes[:, None], torch.rand(count, classes) / 3, torch.randn(count, 8), boxes + 1
    return Predictions(*(field.to(dtype) for field in (*fields, torch.tensor([100, 100]))))


def trained(geometry="overlap", **options):
    paper = {"dim": 48, "num_relations": 4, "key_dim": 24, "geometry": geometry, "safe_start": True}
    network = (
        OverlapNetwork(8, **options)
        if geometry == "overlap"
        else DuplicateRemoval(8, **paper | options)
    ).eval()
    for parameter in network.parameters():
        parameter.data.normal_(std=0.2)
    return network


def test_matches_the_authors_scores_order_and_targets():
    data = np.load(ROOT / "tests/reference/duplicate_removal.npz")
    data = {key: torch.from_numpy(value) for key, value in data.items()}
    network = DuplicateRemoval(64, key_dim=8)
    own = ("rank", "appearance", "classifier")
    network.load_state_dict(
        {k if k.startswith(own) else f"relation.{k}": v for k, v in data.items() if "." in k}
    )
    boxes = data["boxes"]
    predictions = Predictions(boxes[:, None], data["scores"], data["features"], boxes, boxes[0, 2:])
    candidates = best_of_each_class(predictions, 40, 0.0)
    assert torch.equal(candidates.rows, data["order"].long())
    final = candidates.scores[..., None] * network(candidates, predictions).sigmoid()
    torch.testing.assert_close(final, data["final_scores"], atol=1e-4, rtol=1e-3)
    targets = duplicate_targets(
        candidates.ungrouped(), data["gt_boxes"], data["gt_classes"], THRESHOLDS
    )
    assert torch.equal(targets.view(3, 40, 5), data["targets"].float())
    plain = authors.duplicate_removal(network, boxes, data["scores"], data["features"], 40)
    torch.testing.assert_close(plain, final.mean(dim=-1), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("rank", ["rank", "score", "none"])
@pytest.mark.parametrize("geometry", ["overlap", "relative", "unary", "none"])
def test_one_group_for_the_image_equals_one_for_each_class(geometry, rank):
    predictions = scene(dtype=torch.double)
    network = trained(geometry=geometry, rank=rank, appearance=rank != "score").double()
    results = []
    for candidates in (
        best_of_each_class(predictions, 60, 0.0),
        best_of_image(predictions, 999, 0.0),
    ):
        logits, scores = network(candidates, predictions).flatten(0, 1), candidates.scores.flatten()
        results.append(logits[scores.argsort(descending=True)[:180]])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("seed", range(3))
def test_tiled_overlaps_equal_the_plain_formula(monkeypatch, seed):
    candidates = best_of_image(scene(seed=seed), 150, 0.0)
    whole = overlap_cues.find_overlaps(candidates)
    monkeypatch.setattr(overlap_cues, "CPU_TILE", 1)
    torch.testing.assert_close(overlap_cues.find_overlaps(candidates), whole)
    boxes, _, classes, _ = candidates.ungrouped()
    above = (box_iou(boxes, boxes) * (classes[:, None] == classes)).tril(-1)
    matrix_nms = (above**2 - above.amax(dim=1) ** 2).amax(dim=1).clamp(min=0)
    torch.testing.assert_close(whole.decay[0], matrix_nms)


@pytest.mark.parametrize("options", [{}, {"geometry": "relative", "rank": "rank"}])
def test_gradients_match_finite_differences(options):
    predictions, network = scene(6, dtype=torch.double), trained(**options).double()
    candidates = best_of_image(predictions, 12, 0.0)
    names, values = zip(*network.named_parameters())

    def call(features, *values):
        inputs = candidates, predictions._replace(features=features)
        return torch.func.functional_call(network, dict(zip(names, values)), inputs)

    assert torch.autograd.gradcheck(
        call, (predictions.features.requires_grad_(), *values), fast_mode=True
    )


def test_the_default_network_has_no_graph_break():
    predictions, network = scene(), trained()
    inputs = best_of_image(predictions, 100, 0.0), predictions
    whole = torch.compile(network, backend="eager", fullgraph=True)
    torch.testing.assert_close(whole(*inputs), network(*inputs))
