import numpy as np
import pytest
from detectron2.data.datasets import builtin_meta

from relation_rcnn.outputs.detections.overlay import LIMBS
from relation_rcnn.outputs.drawing import class_color, draw_boxes


def test_labels_at_one_corner_do_not_cover_each_other():
    image, box = np.zeros((400, 400, 3), np.uint8), [50, 50, 300, 300]
    alone = (draw_boxes(image, [box], ["cat"], [1]) == class_color(1)).all(axis=2)
    both = (draw_boxes(image, [box, box], ["cat", "cat"], [0, 1]) == class_color(1)).all(axis=2)
    assert both.sum() >= alone[:49].sum() > 100


@pytest.mark.parametrize("seed", range(3))
def test_labels_leave_small_objects_in_view(seed):
    rng = np.random.default_rng(seed)
    cells = rng.choice(30 * 30, 400, replace=False)
    corners = 300 + 50 * np.stack(np.divmod(cells, 30), axis=1)
    boxes = np.hstack([corners, corners + rng.integers(16, 46, (400, 2))])
    image = np.zeros((2000, 3000, 3), np.uint8)
    drawn = draw_boxes(image, boxes, ["jellyfish 97%"] * 400, cells % 7).any(axis=2)
    lines = draw_boxes(image, boxes, [""] * 400, cells % 7).any(axis=2)
    assert max(drawn[y + 2 : v - 1, x + 2 : u - 1].mean() for x, y, u, v in boxes) < 0.25
    assert (drawn & ~lines).sum() > 100 * 60 * 10  # a hundred labels still find room


def test_a_person_has_the_limbs_that_detectron2_draws():
    names = builtin_meta.COCO_PERSON_KEYPOINT_NAMES
    limbs = [(names[start], names[end]) for start, end in LIMBS[len(names)]]
    assert limbs == [rule[:2] for rule in builtin_meta.KEYPOINT_CONNECTION_RULES]
