"""Finds places for labels in a picture, where they hide neither objects nor each other."""

import numpy as np

MAX_HIDDEN = 0.15  # of a box's area, by all labels together


class FreeSpace:
    """What is still free in a picture of this size that shows `boxes` (N, 4), in XYXY pixels."""

    def __init__(self, boxes: np.ndarray, width: int, height: int) -> None:
        self._size = np.array([width, height])
        self._obstacles = boxes
        self._spare = MAX_HIDDEN * abs(boxes[:, 2:] - boxes[:, :2]).prod(axis=1)

    def take(self, box: list[int], wide: int, high: int, margin: int) -> tuple[slice, slice] | None:
        """The rows and columns for a label that touches `box`, or None if there is no room.

        Args:
            margin: how far the box's line reaches beyond the box.
        """
        left, top, right, bottom = box[0] - margin, box[1] - margin, box[2] + 1, box[3] + 1
        inside = range(top, min(top + 3 * high, bottom - high + 1), high)
        corners = [(x, y) for y in (top - high, *inside, bottom) for x in (left, right - wide)]
        corners += [(right, top), (left - wide, top)]
        starts = np.clip(corners, 0, self._size - (wide, high))
        ends = starts + np.array([wide, high])
        lows, highs = self._obstacles[:, :2], self._obstacles[:, 2:]
        (near,) = ((lows < ends.max(axis=0)) & (highs > starts.min(axis=0))).all(axis=1).nonzero()
        sides = np.minimum(ends[:, None], highs[near]) - np.maximum(starts[:, None], lows[near])
        hidden = sides.clip(min=0).prod(axis=2)
        (free,) = (hidden <= self._spare[near]).all(axis=1).nonzero()
        if not len(free):
            return None
        (x, y), end = starts[free[0]], ends[free[0]]
        self._spare[near] -= hidden[free[0]]
        self._obstacles = np.vstack([self._obstacles, [x, y, *end]])
        self._spare = np.append(self._spare, 0)
        return np.s_[y : y + high, x : x + wide]
