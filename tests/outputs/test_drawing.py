import numpy as np

from relation_rcnn.outputs.drawing import class_color, draw_boxes


def test_labels_at_one_corner_do_not_cover_each_other():
    image, box = np.zeros((400, 400, 3), np.uint8), [50, 50, 300, 300]
    alone = (draw_boxes(image, [box], ["cat"], [1]) == class_color(1)).all(axis=2)
    both = (draw_boxes(image, [box, box], ["cat", "cat"], [0, 1]) == class_color(1)).all(axis=2)
    assert both.sum() >= alone[:49].sum() > 100
