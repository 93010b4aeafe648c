"""Reads LabelMe's JSON, one file an image, which AnyLabeling and X-AnyLabeling also write."""

import base64
import io
import math
import os
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from ...errors import InputError
from .. import masks
from ..dataset import Box, Labels, Sample
from ..keypoints import PERSON_KEYPOINTS, shifted
from ..limits import MAX_BOXES_PER_IMAGE, MAX_KEYPOINTS, MAX_LABELME_BYTES, MAX_PIXELS, enforce
from ..parsing import class_name, contains, entries, flag, numbers, read_json, stated_size
from .class_names import class_key
from .per_image import add_samples, find_image, image_folders
from .tree import Tree, fold, stem

TITLE = "LabelMe JSON"
SIGNATURE = rb'"shapes"\s*:\s*\['
_NOT_CLASSES = ("__ignore__", "_background_")
_OUTLINES = ("polygon", "rotation", "oriented_rectangle", "quadrilateral")
_WITHOUT_AREA = ("point", "points", "line", "linestrip")
_CIRCLE_CORNERS = 32

Shape = dict[str, Any]
Points = dict[str, list[float]]  # an object's keypoints, by name


def find(tree: Tree) -> list[str]:
    return [path for path in tree.with_suffix(".json") if contains(path, SIGNATURE)]


def read(tree: Tree, files: list[str], keypoints: bool = False) -> Labels:
    labels, samples = Labels(), []
    posed: list[tuple[Box, Points]] = []
    places, known = image_folders(tree, files), set(files)
    for path in tree.with_suffix(".json"):
        folders = places.get(os.path.dirname(path), [])
        # By name too, so that a damaged file is reported and its image not taken for background.
        named = any(fold(stem(path)) in tree.listing(f).images_by_stem for f in folders)
        if path not in known and not named:
            continue
        with labels.reading(path):
            document = read_json(path, MAX_LABELME_BYTES)
            if not isinstance(document, dict) or "shapes" not in document:
                raise InputError('not LabelMe JSON, which is an object with "shapes"')
            size = stated_size(document.get("imageWidth"), document.get("imageHeight"))
            image = find_image(tree, path, str(document.get("imagePath") or ""), folders)
            objects = _objects(entries(document, "shapes"), size, path, labels)
            samples.append(Sample(image, path, [box for box, _ in objects], size))
            posed += [(box, points) for box, points in objects if points]
    _attach_keypoints(posed, labels)
    add_samples(tree, samples, labels)
    labels.classes = labels.categories = sorted({box.name for s in samples for box in s.boxes})
    return labels


def _objects(
    shapes: list[Shape], size: tuple[int, int] | None, path: str, labels: Labels
) -> list[tuple[Box, Points]]:
    """Shapes of one label and group are one object, and the group's points are its keypoints."""
    enforce(len(shapes), MAX_BOXES_PER_IMAGE, "shapes")
    groups: dict[str | int, dict[str, list[Shape]]] = {}
    for index, shape in enumerate(shapes):
        group = index if shape.get("group_id") in (None, "") else str(shape["group_id"])
        key = class_key(class_name(shape.get("label")))
        groups.setdefault(group, {}).setdefault(key, []).append(shape)
    objects = []
    for by_class in groups.values():
        boxes, others = [], []
        for members in by_class.values():
            name = class_name(members[0]["label"])
            if name in _NOT_CLASSES:
                labels.warn("shape that marks no object (dropped)", path, name)
                continue
            others += [(name, shape) for shape in members if _kind(shape) in _WITHOUT_AREA]
            if areas := [shape for shape in members if _kind(shape) not in _WITHOUT_AREA]:
                boxes.append(_box(name, areas, size))
        points: Points = {}
        for name, shape in others:
            if _kind(shape) == "point" and len(boxes) == 1 and name not in points:
                points[name] = _coordinates(shape)[:2]
            else:
                labels.warn("point or line that is no object's keypoint (dropped)", path, name)
        objects += [(box, points) for box in boxes]
    return objects


def _kind(shape: Shape) -> str:
    return str(shape.get("shape_type") or "polygon")


def _coordinates(shape: Shape) -> list[float]:
    points = shape.get("points")
    pairs = [numbers(point, "a point") for point in points] if isinstance(points, list) else []
    if {len(pair) for pair in pairs} != {2}:
        raise InputError(f'the "points" of a {shape["label"]} should be a list of [x, y] pairs')
    return [value for pair in pairs for value in pair]


def _box(name: str, shapes: list[Shape], size: tuple[int, int] | None) -> Box:
    outlines = [_outline(shape) for shape in shapes]
    box = Box(name, masks.bounds(outlines))
    box.crowd = any(flag(shape.get("difficult"), '"difficult"') for shape in shapes)
    drawn = [
        outline
        for shape, outline in zip(shapes, outlines)
        if _kind(shape) not in ("rectangle", "mask")
    ]
    box.segmentation = drawn or None
    if painted := [shape for shape in shapes if _kind(shape) == "mask" and shape.get("mask")]:
        if size is None or min(size) < 0:
            raise InputError('a mask needs "imageWidth" and "imageHeight"')
        enforce(size[0] * size[1], MAX_PIXELS, "pixels")
        parts = [_painted(shape, size) for shape in painted]
        if polygons := masks.clean(drawn, *size):
            parts += coco_mask.frPyObjects(polygons, size[1], size[0])
        box.segmentation = {
            "size": [*size[::-1]],
            "counts": coco_mask.merge(parts)["counts"].decode(),
        }
    return box


def _outline(shape: Shape) -> list[float]:
    kind, values = _kind(shape), _coordinates(shape)
    if kind in _OUTLINES:
        return values
    if kind in ("rectangle", "mask"):
        x, y, width, height = masks.bounds([values])
        last = 1 if kind == "mask" else 0  # a mask's corners are its first and last pixels
        return masks.rectangle([x, y, width + last, height + last])[0]
    if kind == "circle" and len(values) == 4:  # its centre, and a point on it
        radius = math.dist(values[:2], values[2:])
        angles = np.linspace(0, 2 * math.pi, _CIRCLE_CORNERS, endpoint=False)
        corners = values[:2] + radius * np.column_stack([np.cos(angles), np.sin(angles)])
        return corners.round(6).ravel().tolist()
    raise InputError(
        f"a {shape['label']} is a {kind} of {len(values) // 2} points, which is unknown"
    )


def _painted(shape: Shape, size: tuple[int, int]) -> dict[str, Any]:
    """The run lengths of a mask shape, which holds the part within its box as a PNG."""
    left, top = (int(value) for value in masks.bounds([_coordinates(shape)])[:2])
    canvas = Image.new("L", size)
    try:
        with Image.open(io.BytesIO(base64.b64decode(shape["mask"])), formats=["PNG"]) as patch:
            canvas.paste(patch.convert("L"), (left, top))
    except (
        OSError,
        ValueError,
        TypeError,
        SyntaxError,
        OverflowError,
        Image.DecompressionBombError,
    ):
        raise InputError(f'the "mask" of a {shape["label"]} is not a PNG in base64') from None
    return coco_mask.encode(np.asfortranarray(np.asarray(canvas) > 0, np.uint8))


def _attach_keypoints(posed: list[tuple[Box, Points]], labels: Labels) -> None:
    names = sorted({name for _, points in posed for name in points})
    enforce(len(names), MAX_KEYPOINTS, "keypoints")
    labels.keypoint_names = list(PERSON_KEYPOINTS) if {*names} == {*PERSON_KEYPOINTS} else names
    for box, points in posed:
        rows = ([*points[n], 2] if n in points else [0, 0, 0] for n in labels.keypoint_names)
        box.keypoints = shifted([value for row in rows for value in row], -0.5)
