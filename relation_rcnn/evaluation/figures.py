"""A report's figures, as plain values that JSON can hold."""

import math
from typing import Any

import numpy as np

from .error_kinds import KINDS, Errors, classify, count_errors, lost_ap
from .matching import IOU, NONE, Matches, confusions
from .thresholds import Counts, Threshold, best_threshold, counts_at, sweep

MOST_UNLABELLED = 1000  # detections that are listed
Figures = dict[str, Any]


def figures(
    matches: Matches, threshold: Threshold, lowest: float, precision: np.ndarray | None
) -> Figures:
    """What report.json holds. docs/report.md describes each key.

    Args:
        lowest: the score under which the model gave no detections.
        precision: COCOeval's, as (IoU, recall, class), or None if there were no detections.
    """
    kept, classes = matches.above(threshold.value), matches.split.classes
    every_error = classify(matches)
    errors = Errors(*(column[: len(kept.detections)] for column in every_error))
    counts, lost = count_errors(kept, errors), lost_ap(matches, every_error)
    steps, curves = sweep(matches, lowest)
    pooled, best = curves.total(), best_threshold(matches, lowest)
    by_class, class_f1 = counts_at(matches, threshold.value), curves.f1
    names = dict(enumerate(classes)) | {NONE: None}
    return {
        "split": matches.split.label,
        "iou": IOU,
        "confidence": {
            "threshold": threshold.value,
            "chosen_by": threshold.chosen_by,
            "chosen_on": threshold.chosen_on,
            **_described(by_class.total()),
        },
        "classes": [
            {"name": name}
            | _described(Counts(*(count[index] for count in by_class)))
            | _class_aps(precision, index, bool(by_class.hits[index] + by_class.misses[index]))
            | {"F1_curve": _plain(class_f1[:, index])}
            for index, name in enumerate(classes)
        ],
        "curve": {"thresholds": steps.tolist()} | _rates(pooled),
        "best_threshold_here": best.value if best.chosen_on else None,
        "errors": {k: {"lost_AP50": _plain(lost[k]), "count": counts[k]} for k in KINDS},
        "confusions": [
            {"true": names[true], "predicted": names[predicted], "count": count}
            for (true, predicted), count in confusions(kept).most_common()
        ],
        "images": _images(kept),
        **_unlabelled(kept, errors),
    }


def _images(kept: Matches) -> list[Figures]:
    """Every image, by falling count of errors, and then by the scores of its false boxes."""
    records, found = kept.split.records, kept.detections
    false = found[~kept.hit]
    hits, false_boxes, misses = (
        np.bincount(rows["image"], minlength=len(records)).tolist()
        for rows in (found[kept.hit], false, kept.objects[kept.missed])
    )
    false_scores = np.bincount(false["image"], false["score"], len(records))
    return [
        {
            "file_name": str(records[image]["file_name"]),
            "index": image,
            "hits": hits[image],
            "false_boxes": false_boxes[image],
            "misses": misses[image],
        }
        for image in np.lexsort((-false_scores, -np.add(false_boxes, misses))).tolist()
    ]


def _unlabelled(kept: Matches, errors: Errors) -> Figures:
    """The detections with no label of their class near them, and none of another under them."""
    found = kept.detections[np.isin(errors.kind, ["background", "both"])]
    listed = [
        {
            "file_name": str(kept.split.records[detection["image"]]["file_name"]),
            "index": int(detection["image"]),
            "class": kept.split.classes[detection["label"]],
            "score": float(detection["score"]),
            "bbox": _plain(detection["box"]),
        }
        for detection in found[:MOST_UNLABELLED]
    ]
    return {"unlabelled_count": len(found), "unlabelled": listed}


def _class_aps(precision: np.ndarray | None, index: int, has_objects: bool) -> Figures:
    if precision is None or not has_objects:
        return dict.fromkeys(("AP", "AP50"), 0.0 if has_objects else None)
    by_iou = 100 * precision[:, :, index].mean(axis=1)
    return {"AP": _plain(by_iou.mean()), "AP50": _plain(by_iou[0])}


def _described(counts: Counts) -> Figures:
    return {name: int(count) for name, count in counts._asdict().items()} | _rates(counts)


def _rates(counts: Counts) -> Figures:
    rates = {"precision": counts.precision, "recall": counts.recall, "F1": counts.f1}
    return {name: _plain(rate) for name, rate in rates.items()}


def _plain(values: Any) -> Any:
    """A number or a row of them, to three decimals, with None for NaN."""
    if isinstance(values, np.ndarray) and values.ndim:
        return [_plain(value) for value in values.tolist()]
    return None if math.isnan(values) else round(float(values), 3)
