"""One image's detections, in the form in which they are drawn and written."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

BAND_PIXELS = 2**21  # of a mask that are pasted at once, at 5 bytes each

Crop = tuple[tuple[slice, slice], np.ndarray]  # rows and columns of an image, and a mask there


@dataclass
class DetectionArrays:
    """N detections. As with `Instances`, a slice or an array of indices or bools selects some.

    Attributes:
        image_size: the image's height H and width W.
        boxes: (N, 4), as x1, y1, x2, y2 in the image's pixels.
        scores, classes: (N,).
        masks: chances (N, S, S), each over its box, or bools (N, H, W) if they are pasted.
        keypoints: (N, K, 3), as x, y and score.
    """

    image_size: tuple[int, int]
    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    masks: np.ndarray | None = None
    keypoints: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: Any) -> "DetectionArrays":
        rows = {name: v[index] for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        return DetectionArrays(self.image_size, **rows)

    def mask_crops(self) -> Iterator[Crop]:
        """Each mask, if there are masks, cut to the part of the image that holds it."""
        for mask, box in zip(() if self.masks is None else self.masks, self.boxes):
            yield _trimmed(mask) if mask.dtype == bool else _pasted(mask, box, *self.image_size)


def _trimmed(mask: np.ndarray) -> Crop:
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    place = np.s_[top : top + height, left : left + width]
    return place, mask[place]


def _pasted(chances: np.ndarray, box: np.ndarray, height: int, width: int) -> Crop:
    """As Detectron2 pastes a mask: resized bilinearly, with zeros around it, and cut at 0.5."""
    rows, down = _bilinear_weights(box[1], box[3], chances.shape[0], height)
    columns, across = _bilinear_weights(box[0], box[2], chances.shape[1], width)
    widened = chances @ across.T
    mask = np.empty((len(down), len(across)), bool)
    step = max(BAND_PIXELS // max(len(across), 1), 1)
    for row in range(0, len(mask), step):
        mask[row : row + step] = down[row : row + step] @ widened >= 0.5
    return (rows, columns), mask


def _bilinear_weights(start: float, end: float, cells: int, side: int) -> tuple[slice, np.ndarray]:
    """Along one axis of a box: the P pixels that it reaches, and their weights (P, `cells`)."""
    first = max(math.floor(start) - 1, 0)
    count = max(min(math.ceil(end) + 1, side) - first, 0) if end > start else 0
    places = (first + np.arange(count) + 0.5 - start) / (end - start) * cells - 0.5
    weights = (1 - abs(places[:, None] - np.arange(cells))).clip(min=0)
    return slice(first, first + count), weights.astype(np.float32)
