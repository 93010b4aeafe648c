"""Puts records into Detectron2's catalogues, ready for its stock mapper and COCO evaluator."""

import json
import os
import re
import tempfile
import weakref
from collections.abc import Sequence
from itertools import count
from shutil import rmtree
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets.builtin_meta import KEYPOINT_CONNECTION_RULES
from detectron2.structures import BoxMode

from . import masks
from .dataset import Record
from .keypoints import PERSON_KEYPOINTS, shifted
from .sides import flip_pairs


def register_records(
    records: Sequence[Record],
    classes: Sequence[str],
    *,
    label: str,
    keypoint_names: Sequence[str] | None = None,
    keypoint_flips: Sequence[tuple[str, str]] | None = None,
) -> str:
    """Register records under a new name made from `label`, and return that name.

    Their boxes must be `XYWH_ABS`, and their `category_id` must index `classes`. Where two records
    share an `image_id`, as those of joined splits may, the registered copies are numbered afresh.
    `keypoint_flips` are the pairs that swap in a mirror; by default the names tell.
    """
    stem = re.sub(r"[^\w-]+", "_", label) or "dataset"
    candidates = (stem if index == 1 else f"{stem}_{index}" for index in count(1))
    name = next(n for n in candidates if n not in DatasetCatalog and n not in MetadataCatalog)
    unique = len({record["image_id"] for record in records}) == len(records)
    registered = [
        {
            **record,
            "image_id": record["image_id"] if unique else index,
            "annotations": [
                {**annotation, "bbox_mode": BoxMode(annotation["bbox_mode"])}
                for annotation in record["annotations"]
            ],
        }
        for index, record in enumerate(records, 1)
    ]
    DatasetCatalog.register(name, lambda: list(registered))
    metadata = MetadataCatalog.get(name)
    folder = tempfile.mkdtemp(prefix="relation_rcnn_")
    weakref.finalize(metadata, _remove, folder, os.getpid())
    json_file = os.path.join(folder, "ground_truth.json")
    with open(json_file, "w", encoding="utf-8") as file:
        file.write(json.dumps(_as_coco(registered, classes)))
    metadata.set(thing_classes=list(classes), evaluator_type="coco", json_file=json_file)
    if keypoint_names:
        names = list(keypoint_names)
        metadata.set(
            keypoint_names=names, keypoint_flip_map=list(keypoint_flips or flip_pairs(names))
        )
        if tuple(names) == PERSON_KEYPOINTS:
            metadata.set(keypoint_connection_rules=KEYPOINT_CONNECTION_RULES)
    return name


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker must leave its parent's file alone
        rmtree(folder, ignore_errors=True)


def _as_coco(records: list[Record], classes: Sequence[str]) -> dict[str, Any]:
    boxes = ((record, annotation) for record in records for annotation in record["annotations"])
    return {
        "info": {},
        "images": [
            {"id": record["image_id"], **{k: record[k] for k in ("file_name", "width", "height")}}
            for record in records
        ],
        "categories": [{"id": index, "name": name} for index, name in enumerate(classes)],
        # Ids start at 1, because COCOeval takes 0 to mean "unmatched".
        "annotations": [
            {"id": index, "image_id": record["image_id"], **_coco_fields(annotation)}
            for index, (record, annotation) in enumerate(boxes, 1)
        ],
    }


def _coco_fields(annotation: Record) -> dict[str, Any]:
    bbox, mask = annotation["bbox"], annotation.get("segmentation")
    area = annotation.get("area")
    if area is None:
        area = masks.area(mask) if mask else bbox[2] * bbox[3]
    fields = {
        "category_id": annotation["category_id"],
        "bbox": bbox,
        "area": area,
        "iscrowd": annotation.get("iscrowd", 0),
    }
    if mask:
        fields["segmentation"] = mask
    if "keypoints" in annotation:
        fields["keypoints"] = shifted(annotation["keypoints"], -0.5)
        fields["num_keypoints"] = sum(visible > 0 for visible in annotation["keypoints"][2::3])
    return fields
