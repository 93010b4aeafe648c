"""The kinds of error of TIDE (Bolya et al., ECCV 2020), and the AP50 that each costs."""

from typing import NamedTuple

import numpy as np

from .matching import IOU, NONE, Matches, overlaps, rows_by

BACKGROUND_IOU = 0.1
KINDS = {
    "class": "A box on an object, with the wrong class",
    "place": "The right class, with an IoU of only 0.1 to 0.5",
    "both": "The wrong class, and an IoU of only 0.1 to 0.5",
    "duplicate": "A second box on an object that was already found",
    "background": "A box with an IoU under 0.1 with every label",
    "missed": "An object with no hit, and no class or place error on it either",
}
RECALLS = np.linspace(0, 1, 101)  # at which COCO takes the precision
_ROWS_AT_ONCE = 1000  # of a crowded image's IoU


class Errors(NamedTuple):
    """What each of a `Matches`' detections is.

    Attributes:
        kind: "hit", or a key of KINDS.
        target: for a class or place error, the index of the object that it is on; else NONE.
    """

    kind: np.ndarray
    target: np.ndarray


def classify(matches: Matches) -> Errors:
    """Give each false box its kind, by TIDE's order of tests. No kind depends on a lower score."""
    found, objects = matches.detections, matches.objects
    # The nearest object of the detection's own class, and then of any other.
    iou, nearest = np.zeros((2, len(found))), np.full((2, len(found)), NONE)
    found_in = rows_by(np.where(matches.hit, NONE, found["image"]))
    for image, columns in rows_by(objects["image"]).items():
        every = found_in.get(image, np.empty(0, int))
        for start in range(0, len(every), _ROWS_AT_ONCE):
            rows = every[start : start + _ROWS_AT_ONCE]
            same = found["label"][rows, None] == objects["label"][columns]
            pairs = overlaps(found[rows], objects[columns]) * np.stack([same, ~same])
            iou[:, rows], nearest[:, rows] = pairs.max(axis=2), columns[pairs.argmax(axis=2)]
    own, other = iou
    tests = {
        "hit": matches.hit,
        "place": (own >= BACKGROUND_IOU) & (own < IOU),
        "class": other >= IOU,
        "duplicate": own >= IOU,
        "both": other >= BACKGROUND_IOU,
    }
    kind = np.select(list(tests.values()), list(tests), "background")
    return Errors(kind, np.select([kind == "place", kind == "class"], list(nearest), NONE))


def count_errors(matches: Matches, errors: Errors) -> dict[str, int]:
    """How many errors there are of each kind."""
    counts = {kind: int((errors.kind == kind).sum()) for kind in KINDS}
    return counts | {"missed": int(_overlooked(matches, errors).sum())}


def lost_ap(matches: Matches, errors: Errors) -> dict[str, float]:
    """For each kind, the AP50 that mending those errors alone would gain.

    Of the class and place errors on an object that has no hit, the best-scoring one becomes its
    hit. All other false boxes of the kind are removed, as are missed objects.
    """
    found, objects, classes = matches.detections, matches.objects, len(matches.split.classes)
    counts = np.bincount(objects["label"], minlength=classes)
    scored: list[int] = np.flatnonzero(counts).tolist()  # as in COCO's mean
    if not scored:
        return dict.fromkeys(KINDS, np.nan)

    def ap(labels: np.ndarray, hit: np.ndarray, counts: np.ndarray) -> float:
        rows = rows_by(labels)
        return float(np.mean([_class_ap(hit[rows.get(k, [])], counts[k]) for k in scored]))

    aimed = np.flatnonzero(np.isin(errors.target, np.flatnonzero(matches.missed)))
    best = aimed[np.unique(errors.target[aimed], return_index=True)[1]]
    before, result = ap(found["label"], matches.hit, counts), {}
    for kind in KINDS:
        labels, hit, left = found["label"].copy(), matches.hit, counts
        mended = best[errors.kind[best] == kind]
        labels[mended], hit[mended] = objects["label"][errors.target[mended]], True
        if kind == "missed":
            left = np.bincount(objects["label"][~_overlooked(matches, errors)], minlength=classes)
        kept = hit | (errors.kind != kind)
        result[kind] = max(ap(labels[kept], hit[kept], left) - before, 0.0)
    return result


def _overlooked(matches: Matches, errors: Errors) -> np.ndarray:
    """For each object, whether it is an error of the kind "missed"."""
    return matches.missed & ~np.isin(np.arange(len(matches.objects)), errors.target)


def _class_ap(hit: np.ndarray, objects: int) -> float:
    """COCO's AP of detections in falling order of score. With nothing left to find, it is full."""
    if not objects:
        return 100.0
    hits = np.cumsum(hit)
    precision = np.append(hits / np.arange(1, len(hit) + 1), 0)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return 100 * float(envelope[np.searchsorted(hits / objects, RECALLS)].mean())
