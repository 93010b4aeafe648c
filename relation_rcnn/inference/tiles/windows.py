"""The square windows through which a model sees a large image, in testing and in training."""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np
from detectron2.config import CfgNode
from detectron2.structures import BoxMode

from ...data import read_image
from .tile_sides import native_side, trained_side

OVERLAP = 0.5  # so that an object of up to half a window's side is whole in one
CONTEXT = 1.3  # a close-up's side, over its object's longer side
MOST_ZOOM = 1.5  # of a close-up against a tile, which bounds the time that a crowd takes
PADDING = 128  # the grey past an image's edge, as in Detectron2's crops
ANYWHERE = 0.25  # the share of training windows that are not placed on an object

Record = dict[str, Any]


class Window(NamedTuple):
    """A part of an image. It may reach past the right and bottom edges."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def height(self) -> int:
        return self.bottom - self.top

    def cut(self, image: np.ndarray, shrink: float = 1.0, padding: int = PADDING) -> np.ndarray:
        """Its pixels, smaller by a factor of `shrink` if that is above 1."""
        part = image[self.top : self.bottom, self.left : self.right]
        size = [self.height, self.width]
        if shrink > 1:
            size, inside = (
                [max(round(s / shrink), 1) for s in hw] for hw in (size, part.shape[:2])
            )
            part = cv2.resize(part, inside[::-1], interpolation=cv2.INTER_AREA)
        missing = [(0, wanted - present) for wanted, present in zip(size, part.shape)]
        return np.pad(part, missing + [(0, 0)] * (part.ndim - 2), constant_values=padding)


def trained_zoom(options: CfgNode) -> float:
    """How much larger than in testing the model has seen objects. Past that, boxes get worse."""
    return float(np.clip(np.max(options.MIN_SIZE_TRAIN) / native_side(options), 1, MOST_ZOOM))


def covering(height: int, width: int, side: int) -> list[Window]:
    """Overlapping tiles of this side, then of twice that and so on, and last the whole image."""
    windows = []
    while side < max(height, width):
        lefts, tops = _starts(width, side), _starts(height, side)
        windows += [Window(x, y, x + side, y + side) for y in tops for x in lefts]
        side *= 2
    return [*windows, Window(0, 0, width, height)]


def random_window(record: Record, options: CfgNode) -> Record:
    """A training example's record, which is of one window if INPUT.TILE is enabled.

    Most windows hold a random object, and double until it is no larger in them than in testing.
    The window is under "window", and the labels that reach into it are cut to it, but not moved.
    """
    if not options.TILE.ENABLED:
        return record
    side, size = trained_side(options), np.array([record["width"], record["height"]])
    boxes = corners(record)
    if len(boxes) and np.random.rand() > ANYWHERE:
        box = boxes[np.random.randint(len(boxes))]
        share = np.random.uniform(OVERLAP, 1 / CONTEXT)  # the most in a tile, and in a close-up
        while share * side < max(box[2:] - box[:2]):
            side *= 2
        start = np.random.uniform(box[2:] - side, box[:2])
    else:
        start = np.random.uniform(-side / 2, size - side / 2)
    if side >= max(size):
        return record
    left, top = np.minimum(start, size - side).clip(0).astype(int).tolist()
    window = Window(left, top, left + side, top + side)
    labels = [
        label | {"bbox": box.tolist(), "bbox_mode": BoxMode.XYXY_ABS}
        for label, box in zip(record["annotations"], boxes.clip(window[:2] * 2, window[2:] * 2))
        if min(box[2:] - box[:2]) > 0
    ]
    return record | {"window": window, "annotations": labels}


def window_of(record: Record) -> Window:
    """The part of its image that a record is of."""
    return record.get("window") or Window(0, 0, record["width"], record["height"])


def read_window(record: Record) -> np.ndarray:
    """The BGR pixels that a record is of."""
    image = read_image(record["file_name"])
    return record["window"].cut(image) if "window" in record else image


def corners(record: Record) -> np.ndarray:
    """A record's N boxes as (N, 4): x1, y1, x2, y2."""
    boxes = np.array([label["bbox"] for label in record["annotations"]], float).reshape(-1, 4)
    sized = [label["bbox_mode"] == BoxMode.XYWH_ABS for label in record["annotations"]]
    boxes[sized, 2:] += boxes[sized, :2]
    return boxes


def _starts(length: int, side: int) -> list[int]:
    room = max(length - side, 0)
    return np.linspace(0, room, math.ceil(room / (side * (1 - OVERLAP))) + 1, dtype=int).tolist()
