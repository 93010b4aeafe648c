"""One object's classes share one confidence, while objects that overlap keep their own."""

import pytest
import torch

from relation_rcnn.layers.predictions import Predictions
from relation_rcnn.modeling import LearnedNMS

CARD, HORSE, RIDER = [10.0, 10, 90, 130], [200.0, 60, 340, 200], [230.0, 20, 310, 170]


def confidences(boxes, scores, labels):
    """Each class's best confidence, after a fit on one image with these boxes and classes."""
    learned = LearnedNMS(feature_dim=8).eval()
    learned.network.rivals.begin_fitting([tuple(map(torch.tensor, zip(*labels)))])
    scene = Predictions(
        boxes[:, None], scores, torch.zeros(len(boxes), 8), boxes, boxes.amax(0)[2:] + 9
    )
    found = learned(scene)
    return [found.scores[found.classes == index].max() for index in range(scores.shape[1])]


def clusters(*boxes, seed=0):
    """Six confident boxes on each, in a class of its own."""
    torch.manual_seed(seed)
    rows = torch.tensor(boxes).repeat_interleave(6, dim=0)
    scores = torch.eye(len(boxes)).repeat_interleave(6, dim=0) * (
        0.9 + 0.09 * torch.rand(len(rows), 1)
    )
    return rows + torch.randn_like(rows), scores


@pytest.mark.parametrize("seed", range(5))
def test_rival_classes_do_not_sum_above_one_but_a_rider_and_a_horse_stay(seed):
    labels = [(CARD, 0), (HORSE, 2), (RIDER, 3)]
    nine, ten, horse, rider = confidences(*clusters(CARD, CARD, HORSE, RIDER, seed=seed), labels)
    assert max(nine, ten) > 0.5 and min(nine, ten) <= max(1 - max(nine, ten), 0.1) + 1e-6
    assert horse > 0.5 and rider > 0.5


def test_classes_that_the_labels_put_on_one_object_both_stay():
    assert min(confidences(*clusters(CARD, CARD), [(CARD, 0), (CARD, 1)])) > 0.5
