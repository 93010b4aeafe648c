import math

import pytest
import torch
from support import random_boxes
from torchvision.ops import box_iou

from relation_rcnn.layers.predictions import Predictions
from relation_rcnn.modeling import NMS, LearnedNMS, SoftNMS


def predictions(boxes, scores):
    return Predictions(
        boxes[:, None], scores, torch.zeros(len(boxes), 8), boxes, torch.tensor([1e5, 1e5])
    )


def crowd(objects, copies=6, classes=1, seed=0):
    """Apart objects in a row, each found several times with a high score."""
    torch.manual_seed(seed)
    truth = torch.tensor([0.0, 0, 60, 60]) + torch.arange(objects)[:, None] * torch.tensor(
        [80, 0] * 2
    )
    boxes = truth.repeat_interleave(copies, dim=0) + torch.randn(objects * copies, 4) + 5
    scores = torch.zeros(len(boxes), classes)
    scores[:, -1] = 0.9 + 0.09 * torch.rand(len(boxes))
    return predictions(boxes, scores), truth + 5


def one_by_one(boxes, scores, decay):
    scores, left, kept = scores.tolist(), set(range(len(boxes))), []
    overlap = box_iou(boxes, boxes).tolist()
    while left:
        best = max(left, key=scores.__getitem__)
        left.remove(best)
        kept.append(scores[best])
        for other in left:
            scores[other] *= decay(overlap[best][other])
    return kept


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("method", ["gaussian", "linear"])
def test_soft_nms_equals_the_sequential_algorithm(method, seed):
    torch.manual_seed(seed)
    boxes, scores, limit = random_boxes(40, seed), torch.rand(40, 4) ** 3, [5, 20, 100, -1][seed]
    decay = {"gaussian": lambda u: math.exp(-u * u / 0.4), "linear": lambda u: 1 - u * (u > 0.3)}
    expected = [s for column in scores.T for s in one_by_one(boxes, column, decay[method])]
    expected = sorted((s for s in expected if s > 0.05), reverse=True)[
        : limit if limit > 0 else None
    ]
    soft = SoftNMS(method=method, sigma=0.4, iou_threshold=0.3, detections_per_image=limit)
    assert soft(predictions(boxes, scores)).scores.tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("objects, classes", [(3, 1), (3, 1203), (400, 2)])
def test_an_untrained_learned_nms_keeps_each_object_once(objects, classes):
    scene, truth = crowd(objects, classes=classes)
    with torch.no_grad():
        found = LearnedNMS(feature_dim=8, detections_per_image=max(objects, 100)).eval()(scene)
    sure = found.take(found.scores > 0.5)
    assert len(sure.boxes) == objects and (box_iou(truth, sure.boxes).amax(dim=1) > 0.8).all()
    assert (sure.classes == classes - 1).all()


def test_exact_copies_leave_one_and_classes_do_not_suppress_each_other():
    boxes = torch.tensor([[10.0, 10, 90, 90]]).repeat(12, 1)
    scores = torch.tensor([[0.99, 0.0]] * 6 + [[0.0, 0.99]] * 6)
    with torch.no_grad():
        found = LearnedNMS(feature_dim=8).eval()(predictions(boxes, scores))
    assert sorted(found.classes[found.scores > 0.4].tolist()) == [0, 1]


@pytest.mark.parametrize("build", [NMS, SoftNMS, lambda **o: LearnedNMS(feature_dim=8, **o)])
def test_the_threshold_and_the_limit_act_on_final_scores(build):
    scene = predictions(random_boxes(60), torch.rand(60, 3, generator=torch.manual_seed(0)))
    everything = build(score_threshold=0.05).eval()(scene).scores
    assert torch.equal(everything, everything.sort(descending=True).values)
    torch.testing.assert_close(
        build(score_threshold=0.3).eval()(scene).scores, everything[everything > 0.3]
    )
    assert len(build().eval()(scene._replace(scores=scene.scores * 0)).scores) == 0
