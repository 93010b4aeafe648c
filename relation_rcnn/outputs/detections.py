"""Draws a model's detections: boxes, masks and keypoints."""

import cv2
import numpy as np
from detectron2.data.datasets.builtin_meta import (
    COCO_PERSON_KEYPOINT_NAMES,
    KEYPOINT_CONNECTION_RULES,
)
from detectron2.structures import Instances

from .box_masks import mask_crops
from .drawing import class_color, draw_boxes_on

KEYPOINT_THRESHOLD = 0.05  # as in Detectron2's visualizer
LIMBS = [
    [COCO_PERSON_KEYPOINT_NAMES.index(name) for name in rule[:2]]
    for rule in KEYPOINT_CONNECTION_RULES
]


def draw_detections(image: np.ndarray, found: Instances, class_names: list[str]) -> np.ndarray:
    """A copy of a BGR image (H, W, 3) with these detections, which must be on the CPU."""
    classes = found.pred_classes.tolist()
    image = image.copy()
    if found.has("pred_masks"):
        for (place, mask), index in zip(mask_crops(found), classes):
            part = image[place]
            part[mask] = part[mask] // 2 + np.array(class_color(index), np.uint8) // 2
    if found.has("pred_keypoints"):
        for points, index in zip(found.pred_keypoints.numpy(), classes):
            _draw_keypoints(image, points, class_color(index))
    labels = [f"{class_names[i]} {score:.0%}" for i, score in zip(classes, found.scores.tolist())]
    draw_boxes_on(image, found.pred_boxes.tensor.numpy(), labels, classes)
    return image


def _draw_keypoints(image: np.ndarray, points: np.ndarray, color: tuple[int, int, int]) -> None:
    width = max(round(max(image.shape) / 400), 1)
    seen = {i: (round(x), round(y)) for i, (x, y, s) in enumerate(points) if s > KEYPOINT_THRESHOLD}
    for start, end in LIMBS if len(points) == len(COCO_PERSON_KEYPOINT_NAMES) else []:
        if start in seen and end in seen:
            cv2.line(image, seen[start], seen[end], color, width, cv2.LINE_AA)
    for point in seen.values():
        cv2.circle(image, point, width + 1, (255, 255, 255), -1, cv2.LINE_AA)
