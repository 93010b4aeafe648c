"""Reads COCO JSON: COCO's own layout, and the exports of Roboflow, CVAT and FiftyOne."""

import math
import os
import re
from typing import Any

from ...errors import InputError
from ..dataset import Box, Labels, Sample
from ..limits import MAX_CLASSES, MAX_INDEX_BYTES, MAX_KEYPOINTS, enforce
from ..masks import around_turned, bounds
from ..parsing import (
    class_name,
    contains,
    entries,
    flag,
    integer,
    number,
    numbers,
    read_json,
    stated_size,
)
from ..splits import canonical_split, is_split, split_in
from . import labelme
from .class_names import note_shared_names
from .tree import Tree, fold, parts, stem

TITLE = "COCO JSON"
_OTHER_TASKS = ("captions_", "stuff_", "panoptic_", "image_info_")
_KEYPOINTS = "person_keypoints_"
_IMAGE_FOLDERS = ("images", "", "data", "JPEGImages", "imgs", "img")
_BOX_MODES = ("XYXY_ABS", "XYWH_ABS", "XYXY_REL", "XYWH_REL", "XYWHA_ABS")  # Detectron2's, by value


def find(tree: Tree) -> list[str]:
    return [path for path in tree.with_suffix(".json") if _looks_like_coco(path)]


def _looks_like_coco(path: str) -> bool:
    name = fold(stem(path))
    if name.startswith(_OTHER_TASKS):
        return False
    if contains(path, rb'"images"\s*:\s*\[\s*\{'):
        return True
    # By name too, so that a damaged file is reported and not passed over.
    named = is_split(name) or name.startswith(("instances_", _KEYPOINTS, "_annotations.coco"))
    return named and not contains(path, labelme.SIGNATURE)


def read(tree: Tree, files: list[str], keypoints: bool = False) -> Labels:
    labels = Labels()
    files = [path for path in files if stem(path).startswith(_KEYPOINTS) == keypoints] or files
    splits = {path: split_in([*tree.relative(path)[:-1], stem(path)]) for path in files}
    training = {path for path in files if canonical_split(splits[path]) in ("train", "trainval")}
    if len({name[-4:] for name in splits.values() if re.search(r"20\d\d$", name)}) > 1:
        detail = "they share images across splits, so keep one year's JSON files in this folder"
        labels.fail("several releases of COCO", tree.root, detail)
        return labels
    for split in dict.fromkeys(splits.values()):
        merged = [path for path in files if splits[path] == split]
        if len(merged) > 1 and (split or not training):
            labels.notes.append(f"Merged {', '.join(merged)} into one split.")
    # The training file goes first, because it sets the order of the classes.
    for path in sorted(files, key=lambda path: path not in training):
        split = splits[path] or (_own_name(tree, path) if training else "")
        with labels.reading(path):
            _read_file(tree, path, split, labels)
    labels.classes = list(dict.fromkeys(labels.classes))
    _settle_crowds(labels, training or set(files))
    return labels


def _settle_crowds(labels: Labels, training: set[str]) -> None:
    """Where every training object is a crowd's mask, iscrowd only tells how masks are stored."""
    samples = [sample for split in labels.splits.values() for sample in split]
    boxes = [box for sample in samples if sample.source in training for box in sample.boxes]
    if boxes and all(box.crowd and isinstance(box.segmentation, dict) for box in boxes):
        for box in (box for sample in samples for box in sample.boxes):
            box.crowd = box.crowd and not isinstance(box.segmentation, dict)
        labels.notes.append(
            "Every mask has iscrowd 1, as a brush leaves it, so each is one object."
        )


def _own_name(tree: Tree, path: str) -> str:
    """The name of a split such as annotations/instances_night.json or night/labels.json."""
    folders = [name for name in tree.relative(path)[:-1] if fold(name) != "annotations"]
    return folders[-1] if folders else stem(path).removeprefix("instances_")


def _read_file(tree: Tree, path: str, split: str, labels: Labels) -> None:
    document = _parse(path)
    names = _read_categories(document, path, labels)
    images = entries(document, "images")
    written = [_file_name(image) for image in images]
    folder = _image_folder(tree, path, split, written)
    samples: dict[int | str, Sample] = {}
    for image, name, found in zip(images, written, tree.locate_images([folder], written)):
        key = _key(image, "id")
        if key in samples:
            raise InputError(f"two images have the id {key}")
        file = found or os.path.join(folder, *parts(name))
        samples[key] = Sample(file, path, image_id=key if isinstance(key, int) else None)
        samples[key].source_id = image["id"]
        with labels.reading(path, name):
            samples[key].size = stated_size(image.get("width"), image.get("height"))
        labels.add(split, samples[key])
    without_mode = []
    for index, annotation in enumerate(entries(document, "annotations")):
        place = f"annotation {annotation.get('id', index)}"
        with labels.reading(path, place):
            image_id, category = _key(annotation, "image_id"), _key(annotation, "category_id")
            if image_id not in samples:
                labels.warn("box of an image that is not listed (dropped)", path, place)
            elif category not in names:
                detail = f"{place}: category_id {category} is not among the categories"
                labels.fail("unknown class", path, detail)
            else:
                samples[image_id].boxes.append(box := _box(annotation, names[category]))
                if box.xywh and annotation.get("bbox_mode") is None:
                    without_mode.append(box)
    _settle_corners(without_mode, path, labels)


def _settle_corners(boxes: list[Box], path: str, labels: Labels) -> None:
    """Read a file's boxes as two corners, if its own polygons or areas show that they are."""
    corners = sum(
        _agrees(box, bounds([box.xywh])) and not _agrees(box, box.xywh)
        for box in boxes
        if box.xywh[0] < box.xywh[2] and box.xywh[1] < box.xywh[3]
    )
    if 20 * corners <= len(boxes):  # so few may agree by chance
        return
    agreeing = [_agrees(box, bounds([box.xywh])) for box in boxes]
    sizes = any(_agrees(box, box.xywh) for box, agrees in zip(boxes, agreeing) if not agrees)
    if sizes or 2 * sum(agreeing) <= len(boxes):
        raise InputError(
            f'by their polygons or areas, {corners:,} of its {len(boxes):,} "bbox" values are two '
            'corners, and not [x, y, width, height]: give each a "bbox_mode", 0 or 1'
        )
    for box in boxes:
        box.xywh = bounds([box.xywh])
    labels.notes.append(f"Read the boxes of {path} as two corners, as its polygons or areas show.")


def _agrees(box: Box, xywh: list[float]) -> bool:
    """Whether an object's polygons, or else its area, give this extent."""
    polygons = box.segmentation if isinstance(box.segmentation, list) else []
    if polygons := [polygon for polygon in polygons if len(polygon) >= 6]:
        return math.dist(bounds(polygons), xywh) <= 3
    return box.area is not None and math.isclose(box.area, xywh[2] * xywh[3], abs_tol=1)


def _parse(path: str) -> dict[str, Any]:
    document = read_json(path, MAX_INDEX_BYTES)
    if not isinstance(document, dict) or not {"images", "categories"} <= document.keys():
        raise InputError('not COCO JSON, which is an object with "images" and "categories"')
    return document


def _key(entry: dict[str, Any], field: str) -> int | str:
    """An id, equal whether it is written 7, 7.0 or "7"."""
    value = entry.get(field)
    if isinstance(value, str):
        digits = re.fullmatch(r"\s*(-?\d{1,30})(\.0*)?\s*", value)
        return int(digits[1]) if digits else value
    return value if isinstance(value, int) else integer(value, f'"{field}"')


def _file_name(image: dict[str, Any]) -> str:
    name = image.get("file_name")
    if name is None and isinstance(image.get("coco_url"), str):  # LVIS
        name = "/".join(image["coco_url"].split("/")[-2:])
    if not isinstance(name, str) or not parts(name):
        raise InputError(f'image {image.get("id")} has no "file_name"')
    return name


def _read_categories(document: dict[str, Any], path: str, labels: Labels) -> dict[int | str, str]:
    """Add a file's classes to `labels`, and return their names by id."""
    categories = entries(document, "categories")
    enforce(len(categories), MAX_CLASSES, "categories")
    names: dict[int | str, str] = {}
    children: dict[str, set[int | str]] = {}
    for entry in sorted(categories, key=lambda entry: _order(_key(entry, "id"))):
        key, name = _key(entry, "id"), class_name(entry.get("name"))
        if names.setdefault(key, name) != name:
            raise InputError(f"the categories {names[key]} and {name} have the same id, {key}")
        labels.category_ids.setdefault(path, {})[name] = entry["id"]
        if str(entry.get("supercategory") or "").strip():
            children.setdefault(class_name(entry["supercategory"]), set()).add(key)
        if isinstance(entry.get("keypoints"), list) and not labels.keypoint_names:
            enforce(len(entry["keypoints"]), MAX_KEYPOINTS, "keypoints")
            labels.keypoint_names = [class_name(point) for point in entry["keypoints"]]
    used = {_key(annotation, "category_id") for annotation in entries(document, "annotations")}
    # A category with no boxes is no class if it is the parent of another, as Roboflow's is.
    classes = [n for key, n in names.items() if key in used or children.get(n, {key}) == {key}]
    note_shared_names(classes, path, labels)
    labels.classes += classes
    labels.categories = labels.categories or list(names.values())
    return names


def _order(key: int | str) -> tuple[bool, int | str]:
    return isinstance(key, str), key


def _image_folder(tree: Tree, path: str, split: str, names: list[str]) -> str:
    """Of the usual places, the one that holds most of a file's images; the nearest on a tie."""
    here = os.path.dirname(path)
    bases = [here] if here == tree.root else [here, os.path.dirname(here), tree.root]
    plain = [tree.find(base, parts(name)) for base in bases for name in _IMAGE_FOLDERS]
    own = {canonical_split(split), stem(path), stem(path).removeprefix("instances_")}
    children = [child for folder in plain if folder for child in tree.listing(folder).folders]
    of_split = [
        child
        for child in children
        if own & {os.path.basename(child), canonical_split(split_in(parts(child)[-1:]))} - {""}
    ]
    # Never another split's folder: its images may have the same names.
    others = [child for child in children if not (split and split_in(parts(child)[-1:]))]
    nested = [tree.find(child, parts(name)) for child in of_split for name in _IMAGE_FOLDERS]
    near = plain[: len(_IMAGE_FOLDERS)] if here != tree.root else []
    folders = [f for f in dict.fromkeys([*near, *nested, *plain, *others]) if f]
    probes = names[:: max(1, len(names) // 50)]

    def score(folder: str) -> tuple[int, int, bool]:
        found = set(tree.locate_images([folder], probes)) - {None}
        as_written = sum(tree.find(folder, parts(name)) is not None for name in probes)
        return len(found), as_written, bool(found or tree.listing(folder).images)

    return max(folders, key=score)


def _box(annotation: dict[str, Any], name: str) -> Box:
    attributes = annotation.get("attributes")
    attributes = attributes if isinstance(attributes, dict) else {}
    # CVAT, known by its "occluded" attribute, sets iscrowd on any mask that was drawn with a brush.
    brushed = "occluded" in attributes and isinstance(annotation.get("segmentation"), dict)
    marks = ("ignore", "difficult") if brushed else ("iscrowd", "ignore", "difficult")
    box = Box(name, _xywh(annotation), any(flag(annotation.get(key), key) for key in marks))
    if annotation.get("area"):
        box.area = number(annotation["area"], '"area"')
    if annotation.get("keypoints"):
        box.keypoints = numbers(annotation["keypoints"], '"keypoints"')
    mask = annotation.get("segmentation")
    if isinstance(mask, dict):
        box.segmentation = mask or None
    elif isinstance(mask, list) and mask:
        polygons = mask if isinstance(mask[0], list) else [mask]
        box.segmentation = [numbers(polygon, '"segmentation"') for polygon in polygons]
    if len(box.xywh) != 4 and (box.xywh or not box.segmentation):
        raise InputError(f'"bbox" should be [x, y, width, height], but has {len(box.xywh)} values')
    if attributes.get("rotation") and not box.segmentation:  # a mask is stored already turned
        box.xywh = around_turned(box.xywh, number(attributes["rotation"], '"rotation"'))
    return box


def _xywh(annotation: dict[str, Any]) -> list[float]:
    """The box as COCO has it. Files made from Detectron2's records may state another bbox_mode."""
    values, mode = numbers(annotation.get("bbox") or [], '"bbox"'), annotation.get("bbox_mode")
    if mode is None or not values:
        return values
    if name := re.search(r"XY[A-Z]+_[A-Z]+", str(mode)):
        mode = name[0]
    else:
        mode = dict(enumerate(_BOX_MODES)).get(integer(mode, '"bbox_mode"'), mode)
    match mode, values:
        case "XYWH_ABS", _:
            return values
        case "XYXY_ABS", [left, top, right, bottom] if right >= left and bottom >= top:
            return [left, top, right - left, bottom - top]
        case "XYWHA_ABS", [x, y, width, height, degrees]:
            return around_turned([x - width / 2, y - height / 2, width, height], degrees)
    raise InputError(f'"bbox" {values} is not a box in pixels with the "bbox_mode" {mode}')
