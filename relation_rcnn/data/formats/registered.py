"""Reads a dataset from Detectron2's catalogue into the records that the other readers give."""

import json
import os
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import pascal_voc
from detectron2.structures import BoxMode
from detectron2.utils.file_io import PathManager
from pycocotools import mask as coco_mask

from ...errors import InputError
from .. import masks
from ..dataset import Record
from ..images import probe_image

RELATIVE = {BoxMode.XYXY_REL: BoxMode.XYXY_ABS, BoxMode.XYWH_REL: BoxMode.XYWH_ABS}


class _NumPyWithStr:
    """NumPy, with the alias that Detectron2 0.6's VOC loader uses and NumPy 1.24 removed."""

    def __getattr__(self, name: str) -> Any:
        return str if name == "str" else getattr(np, name)


def mend_voc_loader() -> None:
    """Make the built-in VOC datasets load on every build of Detectron2. NumPy is not changed."""
    pascal_voc.np = _NumPyWithStr()


def read_registered(name: str) -> tuple[list[Record], bool]:
    """Copies of a registered dataset's records, and whether the stock mapper takes the originals.

    Each copy has a size, an `image_id` of its own and `annotations`, whose boxes are `XYWH_ABS`.
    A rotated box becomes the upright box around it. Keys of the user's own are kept.
    """
    mend_voc_loader()
    try:
        given = list(DatasetCatalog.get(name))
    except OSError as error:
        raise InputError(
            f"The dataset {name} is not here ({error}). Pass --data DIR for your own data, "
            "or set DETECTRON2_DATASETS to the folder that holds Detectron2's."
        ) from None
    metadata = MetadataCatalog.get(name)  # loading may fill it in
    if not metadata.get("thing_classes"):
        raise InputError(
            f"The dataset {name} is registered without class names: "
            f"set MetadataCatalog.get({name!r}).thing_classes."
        )
    records = []
    for index, record in enumerate(given):
        try:
            records.append(_record(record, len(metadata.thing_classes)))
        except (AttributeError, KeyError, TypeError, ValueError, InputError) as error:
            file = record.get("file_name") if isinstance(record, dict) else None
            cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            place = f"Record {index} of the dataset {name}" + (f" ({file})" if file else "")
            raise InputError(f"{place} cannot be read: {cause.rstrip('.')}.") from None
    for record, image_id in zip(records, _image_ids(given)):
        record["image_id"] = image_id
    in_pixels = all(
        "annotations" in r and not any(box["bbox_mode"] in RELATIVE for box in r["annotations"])
        for r in given
    )
    return records, in_pixels


def has_own_json(name: str, records: list[Record]) -> bool:
    """Whether the dataset was registered from a COCO file that pycocotools can score it against.

    pycocotools needs fields that training does not, and takes the id 0 to mean "unmatched".
    """
    metadata = MetadataCatalog.get(name)
    if not metadata.get("json_file") or metadata.get("image_root") is None:
        return False
    with PathManager.open(os.fspath(metadata.json_file), "rb") as file:
        content = json.load(file)
    boxes = content.get("annotations", [])
    return (
        {"info", "annotations"} <= content.keys()
        and {image["id"] for image in content["images"]} == {r["image_id"] for r in records}
        and all(box.get("id") and "area" in box and "iscrowd" in box for box in boxes)
    )


def check_sizes(name: str, records: list[Record]) -> None:
    """Refuse a record whose image has another size, since its labels would not lie on it."""
    for record in records:
        file, stated = record["file_name"], (record["width"], record["height"])
        if (size := probe_image(file)[:2]) != stated:
            raise InputError(
                f"{file} is {size[0]} x {size[1]}, but the dataset {name} says "
                f"{stated[0]} x {stated[1]}."
            )


def _image_ids(records: list[Record]) -> list[Any]:
    """The records' own ids, if they are all different and of one type; else their indices."""
    ids = [_plain(record.get("image_id")) for record in records]
    usable = set(map(type, ids)) in ({int}, {str}) and len(set(ids)) == len(ids)
    return ids if usable else list(range(len(ids)))


def _record(record: Record, num_classes: int) -> Record:
    file = os.fspath(record["file_name"])
    if "width" in record and "height" in record:
        width, height = int(record["width"]), int(record["height"])
    else:
        width, height, _ = probe_image(file)
    boxes = [_annotation(box, width, height, num_classes) for box in record.get("annotations", [])]
    return {**record, "file_name": file, "width": width, "height": height, "annotations": boxes}


def _annotation(given: Record, width: int, height: int, num_classes: int) -> Record:
    box = {key: _plain(value) for key, value in given.items() if key != "segmentation"}
    if box["category_id"] not in range(num_classes):
        raise InputError(
            f"category_id {box['category_id']!r} is not an index into its {num_classes} "
            "thing_classes, counted from 0"
        )
    box["bbox"] = _in_pixels(box["bbox"], BoxMode(box["bbox_mode"]), width, height)
    box.update(bbox_mode=BoxMode.XYWH_ABS, category_id=int(box["category_id"]))
    box["iscrowd"] = int(box.get("iscrowd", 0))
    if (mask := given.get("segmentation")) is not None and len(mask):
        box["segmentation"] = _mask(mask, width, height)
    if "keypoints" in box:
        box["keypoints"] = np.ravel(box["keypoints"]).tolist()
    return box


def _in_pixels(values: Any, mode: BoxMode, width: int, height: int) -> list[float]:
    """A box in any mode as x, y, width and height."""
    box = np.array([values], dtype=float)
    if box.shape != (1, 5 if mode == BoxMode.XYWHA_ABS else 4) or not np.isfinite(box).all():
        raise InputError(f"{values} is not a box in the bbox_mode {mode.name}")
    stated = mode
    if mode in RELATIVE:
        box, mode = box * [width, height, width, height], RELATIVE[mode]
    elif mode == BoxMode.XYWHA_ABS:
        box, mode = BoxMode.convert(box, mode, BoxMode.XYXY_ABS), BoxMode.XYXY_ABS
    xywh = BoxMode.convert(box, mode, BoxMode.XYWH_ABS)[0].tolist()
    if min(xywh[2:]) < 0:
        raise InputError(f"{values} has a negative size in the bbox_mode {stated.name}")
    return xywh


def _mask(mask: Any, width: int, height: int) -> masks.Mask:
    """Polygons, a run-length code or an array of pixels, in a form that JSON holds."""
    if isinstance(mask, np.ndarray):
        mask = coco_mask.encode(np.asfortranarray(mask, dtype=np.uint8))
    if not isinstance(mask, dict):
        return [np.asarray(polygon, dtype=float).ravel().tolist() for polygon in mask]
    counts = mask["counts"].decode() if isinstance(mask["counts"], bytes) else mask["counts"]
    code = {"size": [int(side) for side in mask["size"]], "counts": _plain(counts)}
    return masks.clean(code, width, height) or code


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
