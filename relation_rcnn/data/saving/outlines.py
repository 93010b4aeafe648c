"""Turns a mask's pixels into polygons that a person can edit."""

from functools import reduce

import cv2
import numpy as np

from ..masks import Polygons

TOLERANCE = 0.75  # pixels that a polygon may stray from the mask's edge, to save corners


def outlines(mask: np.ndarray, left: int = 0, top: int = 0) -> Polygons:
    """A polygon for each part of a bool mask (H, W) whose corner is at `left`, `top` of its image.

    Polygons have no holes, so each hole is joined to its part by a cut of no width.
    """
    # OpenCV traces the centres of pixels. On this grid of their corners, that is the mask's edge.
    corners = cv2.dilate(np.pad(mask, (0, 1)).astype(np.uint8), np.ones((2, 2), np.uint8))
    contours, tree = cv2.findContours(
        corners, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top)
    )
    parts: dict[int, list[np.ndarray]] = {}
    for index, contour in enumerate(contours):
        simple = cv2.approxPolyDP(contour, TOLERANCE, closed=True)
        outer = int(tree[0, index, 3])  # -1 unless this is a hole; a part comes before its holes
        ring = (simple if len(simple) > 3 else contour)[:, 0]
        parts.setdefault(index if outer < 0 else outer, []).append(ring)
    return [reduce(_bridged, rings).ravel().tolist() for rings in parts.values()]


def joined(polygons: Polygons) -> list[float]:
    """One polygon that covers the same pixels as all of these."""
    return reduce(_bridged, (np.reshape(each, (-1, 2)) for each in polygons)).ravel().tolist()


def _bridged(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Two rings of points (N, 2) as one, which goes there and back between their nearest points."""
    distances = np.linalg.norm(first[:, None] - second, axis=2)
    i, j = np.unravel_index(distances.argmin(), distances.shape)
    return np.concatenate([first[: i + 1], second[j:], second[: j + 1], first[i:]])
