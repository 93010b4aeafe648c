"""Polygons and run-length masks: their validity, extent and area."""

import math
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from ..errors import InputError
from .parsing import numbers

Polygons = list[list[float]]
Mask = Polygons | dict[str, Any]


def clean(mask: Mask, width: int, height: int) -> Mask | None:
    """The mask in Detectron2's form, or None if nothing is left of it."""
    if isinstance(mask, list):
        polygons = [polygon for polygon in mask if len(polygon) >= 6 and len(polygon) % 2 == 0]
        # Drawing a polygon takes memory in proportion to its perimeter.
        if any(max(map(abs, polygon)) > 10 * max(width, height) for polygon in polygons):
            raise InputError("a polygon reaches far outside the image")
        return polygons or None
    if numbers(mask.get("size"), "a mask's size") != [height, width]:
        raise InputError(f"a mask's size is {mask['size']}, but its image's is {[height, width]}")
    counts = mask.get("counts")
    if not isinstance(counts, str):
        runs = [int(run) for run in numbers(counts, "a mask's counts")]
        if sum(runs) != width * height or min(runs) < 0:
            raise InputError("a mask's counts do not add up to its size")
        packed = coco_mask.frPyObjects({"size": [height, width], "counts": runs}, height, width)
        counts = packed["counts"].decode()
    return {"size": [height, width], "counts": counts}


def bounds(mask: Mask) -> list[float]:
    """The x, y, width and height of the box around a mask."""
    if isinstance(mask, dict):
        return coco_mask.toBbox(mask).tolist()
    xs = [x for polygon in mask for x in polygon[0::2]]
    ys = [y for polygon in mask for y in polygon[1::2]]
    return [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]


def area(mask: Mask) -> float:
    if isinstance(mask, dict):
        return float(coco_mask.area(mask))
    corners = (np.reshape(polygon, (-1, 2)).T for polygon in mask)
    return float(sum(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 for x, y in corners))


def rectangle(xywh: list[float]) -> Polygons:
    x, y, width, height = xywh
    return [[x, y, x + width, y, x + width, y + height, x, y + height]]


def around_turned(xywh: list[float], degrees: float) -> list[float]:
    """The upright box around one that is turned about its centre."""
    if not degrees % 180:
        return xywh
    x, y, width, height = xywh
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    wide, high = width * cos + height * sin, width * sin + height * cos
    return [round(v, 6) for v in (x + (width - wide) / 2, y + (height - high) / 2, wide, high)]
