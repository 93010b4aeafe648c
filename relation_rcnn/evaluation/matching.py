"""Which detection found which object, as pycocotools matches their boxes at IoU 0.5."""

import contextlib
import io
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pycocotools.mask import iou as box_iou

from ..data.named_splits import Split

IOU = 0.5
NONE = -1  # in place of an object's or a class's index
_PLACE: list[Any] = [("image", int), ("label", int), ("box", float, 4)]
OBJECT = np.dtype([*_PLACE, ("crowd", bool)])
DETECTION = np.dtype([*_PLACE, ("score", float), ("match", int)])


@dataclass(frozen=True)
class Matches:
    """A split's objects and detections, as NumPy structured arrays.

    In both, "image" indexes the split's records, "label" its classes, and "box" is XYWH in pixels.

    Attributes:
        objects: the labelled objects, without the crowd regions.
        detections: by falling "score", without those that COCO ignores for lying in a crowd region.
            "match" indexes `objects`, or is NONE for a false box.
    """

    split: Split
    objects: np.ndarray
    detections: np.ndarray

    def above(self, threshold: float) -> "Matches":
        """With the detections that score `threshold` or more. No match depends on a lower score."""
        return replace(self, detections=self.detections[self.detections["score"] >= threshold])

    @property
    def hit(self) -> np.ndarray:
        """For each detection, whether it found an object."""
        return self.detections["match"] != NONE

    @property
    def missed(self) -> np.ndarray:
        """For each object, whether no detection found it."""
        return ~np.isin(np.arange(len(self.objects)), self.detections["match"])


def match(split: Split, detections: dict[Any, list[dict[str, Any]]], limit: int) -> Matches:
    """Match each class's detections to its objects.

    Args:
        detections: by image id, each with an XYWH "bbox", a "score" and a "class" of the split.
        limit: the most detections of one class that count in an image, which is COCO's maxDets.
    """
    labelled, detected = [], []
    for image, record in enumerate(split.records):
        for a in record["annotations"]:
            labelled.append((image, a["category_id"], a["bbox"], bool(a.get("iscrowd"))))
        for d in detections.get(record["image_id"], []):
            detected.append((image, d["class"], d["bbox"], d["score"], NONE))
    objects, found = np.array(labelled, OBJECT), np.array(detected, DETECTION)
    objects = objects[np.argsort(objects["crowd"], kind="stable")]
    found = found[np.argsort(-found["score"], kind="stable")]

    def keys(rows: np.ndarray) -> np.ndarray:
        return rows["image"] * len(split.classes) + rows["label"]

    past_limit = [rows[limit:] for rows in rows_by(keys(found)).values() if len(rows) > limit]
    found = np.delete(found, np.concatenate(past_limit) if past_limit else [])
    found["match"] = _coco_matches(found, keys(found), objects, keys(objects))
    count = np.count_nonzero(~objects["crowd"])
    return Matches(split, objects[:count], found[found["match"] < count])


def confusions(matches: Matches) -> Counter[tuple[int, int]]:
    """Counts by true class and predicted class, in which each object and detection appears once.

    False boxes are matched to the missed objects whatever their class. For those that are left,
    the true class of a false box and the predicted class of a miss are NONE.
    """
    false, missed = matches.detections[~matches.hit], matches.objects[matches.missed]
    paired = _coco_matches(false, false["image"], missed, missed["image"])
    hits = matches.detections["label"][matches.hit].tolist()
    counts = Counter(zip(hits, hits))
    counts.update(zip(np.append(missed["label"], NONE)[paired].tolist(), false["label"].tolist()))
    left = np.delete(missed["label"], paired[paired != NONE])
    counts.update((label, NONE) for label in left.tolist())
    return counts


def rows_by(keys: np.ndarray) -> dict[int, np.ndarray]:
    """For each value among `keys`, the indices that have it, in order."""
    order = np.argsort(keys, kind="stable")
    values, starts = np.unique(keys[order], return_index=True)
    return dict(zip(values.tolist(), np.split(order, starts[1:])))


def overlaps(found: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """COCO's IoU, as (detections, objects). Neither may be empty."""
    return np.asarray(box_iou(found["box"], objects["box"], objects["crowd"].astype(np.uint8)))


def _coco_matches(
    found: np.ndarray, found_keys: np.ndarray, objects: np.ndarray, object_keys: np.ndarray
) -> np.ndarray:
    """For each detection, the index of the object that COCOeval gives it among those of its key.

    COCOeval visits every class in every image, in Python. To save that time, each key is given to
    it as an image of one class, with only the detections that overlap an object enough to match.
    """
    candidates = np.zeros(len(found), bool)
    objects_with = rows_by(object_keys)
    for key, rows in rows_by(found_keys).items():
        if key in objects_with:
            candidates[rows] = overlaps(found[rows], objects[objects_with[key]]).max(axis=1) >= IOU
    with contextlib.redirect_stdout(io.StringIO()):
        truth = _as_coco(objects, object_keys, np.arange(len(objects)))
        scorer = COCOeval(truth, _as_coco(found, found_keys, np.flatnonzero(candidates)), "bbox")
        options = scorer.params
        options.iouThrs, options.areaRng, options.maxDets = [IOU], [[0, np.inf]], [len(found)]
        scorer.evaluate()
    result = np.full(len(found), NONE)
    for image in scorer.evalImgs:
        result[np.array(image["dtIds"], int) - 1] = image["dtMatches"][0] - 1
    return result


def _as_coco(boxes: np.ndarray, keys: np.ndarray, rows: np.ndarray) -> COCO:
    """These rows, with ids from 1, because COCOeval takes 0 to mean "unmatched"."""
    field, name = ("crowd", "iscrowd") if boxes.dtype == OBJECT else ("score", "score")
    columns = rows + 1, keys[rows], boxes["box"][rows], boxes[field][rows]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": key} for key in np.unique(keys[rows]).tolist()],
        "categories": [{"id": 1}],
        "annotations": [
            {"id": number, "image_id": key, "category_id": 1, "bbox": box, "area": 1, name: value}
            for number, key, box, value in zip(*(column.tolist() for column in columns))
        ],
    }
    coco.createIndex()
    return coco
