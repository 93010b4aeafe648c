"""Describes a checked dataset: as numbers, as text and as pictures."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from ..outputs.drawing import draw_boxes
from ..outputs.writing import write_image
from .dataset import Dataset, Record
from .images import read_image

CROWDED_IOU = 0.5
_PICTURES_PER_SPLIT = 4
_OVERLAP_ROWS = 256


def summarize(dataset: Dataset) -> dict[str, Any]:
    """Classes, counts, crowding and defects, ready for JSON. Splits have the data's own names."""
    return {
        "root": str(dataset.root),
        "format": dataset.format,
        "ok": not any(defect.fatal for defect in dataset.defects),
        "classes": dataset.classes,
        "splits": {
            dataset.source_names[split]: _statistics(records, dataset.classes)
            for split, records in dataset.splits.items()
        },
        "has_masks": dataset.has_masks,
        "keypoint_names": dataset.keypoint_names,
        "notes": dataset.notes,
        "defects": [asdict(defect) for defect in dataset.defects],
    }


def _statistics(records: list[Record], classes: list[str]) -> dict[str, Any]:
    counts = [len(record["annotations"]) for record in records]
    by_class = Counter(a["category_id"] for record in records for a in record["annotations"])
    return {
        "images": len(records),
        "boxes": sum(counts),
        "background_images": counts.count(0),
        "crowd_boxes": sum(a["iscrowd"] for record in records for a in record["annotations"]),
        "mean_boxes_per_image": round(sum(counts) / max(len(counts), 1), 1),
        "max_boxes_per_image": max(counts, default=0),
        "overlapping_boxes": sum(map(_overlapping, records)),
        "boxes_per_class": {name: by_class[index] for index, name in enumerate(classes)},
    }


def _overlapping(record: Record) -> int:
    """How many boxes overlap another of their class so much that NMS would drop one of the two."""
    by_class: dict[int, list[list[float]]] = {}
    for annotation in record["annotations"]:
        if not annotation["iscrowd"]:
            by_class.setdefault(annotation["category_id"], []).append(annotation["bbox"])
    count = 0
    for boxes in (np.array(group, float) for group in by_class.values() if len(group) > 1):
        boxes = boxes[boxes[:, 0].argsort()]
        left, right = boxes[:, 0], boxes[:, 0] + boxes[:, 2]
        for start in range(0, len(boxes), _OVERLAP_ROWS):
            rows = slice(start, start + _OVERLAP_ROWS)
            near = boxes[(left <= right[rows].max()) & (right >= left[start])]
            iou = coco_mask.iou(boxes[rows], near, [0] * len(near))
            count += int(((iou > CROWDED_IOU).sum(axis=1) > 1).sum())  # one match is itself
    return count


def as_text(dataset: Dataset) -> str:
    splits = summarize(dataset)["splits"]
    titles = {
        "images": "images",
        "background_images": "  with no boxes",
        "boxes": "boxes",
        "crowd_boxes": "  crowd or difficult",
        "overlapping_boxes": f"  overlapping (IoU > {CROWDED_IOU})",
        "mean_boxes_per_image": "  per image, mean",
        "max_boxes_per_image": "  per image, most",
    }
    rows = [["", *splits]]
    rows += [[title, *(f"{s[key]:,}" for s in splits.values())] for key, title in titles.items()]
    rows += [[], [f"classes ({len(dataset.classes)})"]]
    rows += [
        [f"  {name}", *(f"{split['boxes_per_class'][name]:,}" for split in splits.values())]
        for name in dataset.classes
    ]
    first = max(len(row[0]) for row in rows if row)
    width = max((len(cell) for row in rows for cell in row[1:]), default=0) + 3
    table = [
        "".join([*(cell.ljust(first) for cell in row[:1]), *(c.rjust(width) for c in row[1:])])
        for row in rows
    ]
    lines = [*dataset.notes, "", *map(str.rstrip, table)]
    for fatal, title in ((False, "Harmless defects"), (True, "Fatal defects")):
        if found := [f"  {defect}" for defect in dataset.defects if defect.fatal == fatal]:
            lines += ["", f"{title} ({len(found):,}):", *found]
    return "\n".join(lines)


def draw_samples(dataset: Dataset, folder: Path) -> list[Path]:
    """Draw the labels of a few images, spread over each split, and return the files written."""
    written = []
    for split, records in dataset.splits.items():
        labelled = [record for record in records if record["annotations"]]
        spread = labelled[:: max(1, len(labelled) // _PICTURES_PER_SPLIT)]
        for index, record in enumerate(spread[:_PICTURES_PER_SPLIT], 1):
            path = folder / f"labels_{dataset.source_names[split]}_{index}.jpg"
            write_image(path, _draw(record, dataset.classes))
            written.append(path)
    return written


def _draw(record: Record, classes: list[str]) -> np.ndarray:
    annotations = record["annotations"]
    boxes = np.array([annotation["bbox"] for annotation in annotations])
    boxes[:, 2:] += boxes[:, :2]
    names = [classes[a["category_id"]] + (" (crowd)" if a["iscrowd"] else "") for a in annotations]
    class_ids = [annotation["category_id"] for annotation in annotations]
    return draw_boxes(read_image(record["file_name"]), boxes, names, class_ids)
