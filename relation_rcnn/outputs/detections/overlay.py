"""Draws a model's detections: boxes, masks and keypoints."""

import cv2
import numpy as np

from ..drawing import class_color, draw_boxes_on
from .arrays import DetectionArrays

KEYPOINT_THRESHOLD = 0.05  # as in Detectron2's visualizer
# By a skeleton's number of keypoints, the pairs that are joined. COCO's person has 17.
LIMBS = {
    17: [
        *((3, 1), (4, 2), (1, 0), (0, 2)),  # the face
        *((5, 6), (5, 7), (6, 8), (7, 9), (8, 10)),  # the shoulders and arms
        *((11, 12), (11, 13), (12, 14), (13, 15), (14, 16)),  # the hips and legs
    ]
}


def draw_detections(
    image: np.ndarray, found: DetectionArrays, class_names: list[str]
) -> np.ndarray:
    """A copy of a BGR image (H, W, 3) with these detections."""
    classes = found.classes.tolist()
    image = image.copy()
    for (place, mask), index in zip(found.mask_crops(), classes):
        part = image[place]
        part[mask] = part[mask] // 2 + np.array(class_color(index), np.uint8) // 2
    if found.keypoints is not None:
        for points, index in zip(found.keypoints, classes):
            _draw_keypoints(image, points, class_color(index))
    labels = [f"{class_names[i]} {score:.0%}" for i, score in zip(classes, found.scores.tolist())]
    draw_boxes_on(image, found.boxes, labels, classes)
    return image


def _draw_keypoints(image: np.ndarray, points: np.ndarray, color: tuple[int, int, int]) -> None:
    width = max(round(max(image.shape) / 400), 1)
    seen = {i: (round(x), round(y)) for i, (x, y, s) in enumerate(points) if s > KEYPOINT_THRESHOLD}
    for start, end in LIMBS.get(len(points), []):
        if start in seen and end in seen:
            cv2.line(image, seen[start], seen[end], color, width, cv2.LINE_AA)
    for point in seen.values():
        cv2.circle(image, point, width + 1, (255, 255, 255), -1, cv2.LINE_AA)
