"""The report's counts, held to a plain run of pycocotools."""

from collections import Counter

import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, BoxMode, Instances
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import config

from relation_rcnn.data.named_splits import Split
from relation_rcnn.evaluation import evaluator
from relation_rcnn.evaluation.error_kinds import KINDS, classify, lost_ap
from relation_rcnn.evaluation.figures import figures
from relation_rcnn.evaluation.matching import confusions, match
from relation_rcnn.evaluation.thresholds import Threshold, best_threshold

CLASSES = ["a", "b", "c"]


def matched(objects, detections, limit=100):
    """Objects are (image, class, box, crowd), and detections (image, class, box, score)."""
    images = range(1 + max(row[0] for row in [(0,), *objects, *detections]))
    records = [{"image_id": i, "file_name": f"{i}.png", "annotations": []} for i in images]
    found = {image: [] for image in images}
    for image, label, box, crowd in objects:
        records[image]["annotations"].append({"bbox": box, "category_id": label, "iscrowd": crowd})
    for image, label, box, score in detections:
        found[image].append({"bbox": box, "class": label, "score": score})
    return match(Split("data/val", records, CLASSES, CLASSES), found, limit)


def pycocotools_on(objects, detections, limit):
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(6)],
        "categories": [{"id": label} for label in range(len(CLASSES))],
        "annotations": [
            {"id": n, "image_id": i, "category_id": k, "bbox": box, "area": 1, "iscrowd": crowd}
            for n, (i, k, box, crowd) in enumerate(objects, 1)
        ],
    }
    truth.createIndex()
    keys = "image_id", "category_id", "bbox", "score"
    scorer = COCOeval(truth, truth.loadRes([dict(zip(keys, row)) for row in detections]), "bbox")
    scorer.params.areaRng, scorer.params.maxDets = [[0, 1e10]], [limit]
    scorer.evaluate(), scorer.accumulate()
    return scorer


def ap50(objects, detections):
    precision = pycocotools_on(objects, detections, 100).eval["precision"][0]
    return 100 * precision[precision >= 0].mean()


def random_scene(seed):
    """Boxes on a coarse grid and few distinct scores, so that IoUs and scores tie."""
    rng = np.random.default_rng(seed)

    def place():
        box = [*rng.integers(0, 6, 2).tolist(), *rng.integers(1, 6, 2).tolist()]
        return int(rng.integers(5)), int(rng.integers(3)), box

    objects = [(*place(), int(rng.random() < 0.1)) for _ in range(rng.integers(5, 40))]
    near = [
        (image, label if rng.random() < 0.7 else place()[1], (box + rng.integers(0, 2, 4)).tolist())
        for image, label, box, _ in objects * 2
    ]
    places = near + [place() for _ in range(20)] + [(5, 0, [0, 0, 2, 2])]
    return objects, [(*where, int(rng.integers(1, 11)) / 10) for where in places]


@pytest.mark.parametrize("seed", range(30))
def test_counts_agree_with_pycocotools(seed):
    objects, detections = random_scene(seed)
    threshold, limit = (0.1, 0.3, 0.7)[seed % 3], (100, 4)[seed % 2]
    report = figures(matched(objects, detections, limit), Threshold(threshold, "user"), 0, None)
    confident = [row for row in detections if row[3] >= threshold]
    expected = Counter()
    for result in filter(None, pycocotools_on(objects, confident, limit).evalImgs):
        counted, hit = ~result["dtIgnore"][0], result["dtMatches"][0] > 0
        missed = (result["gtMatches"][0] == 0) & (result["gtIgnore"] == 0)
        for key, rows in (
            ("hits", counted & hit),
            ("false_boxes", counted & ~hit),
            ("misses", missed),
        ):
            for owner in CLASSES[result["category_id"]], f"{result['image_id']}.png", "all":
                expected[owner, key] += rows.sum()

    rows = {row["name"]: row for row in report["classes"]} | {"all": report["confidence"]}
    rows |= {row["file_name"]: row for row in report["images"]}
    keys = "hits", "false_boxes", "misses"
    assert Counter({(owner, k): row[k] for owner, row in rows.items() for k in keys}) == expected
    hits, false_boxes, misses = (expected["all", key] for key in keys)
    assert rows["all"]["F1"] == pytest.approx(200 * hits / (2 * hits + false_boxes + misses), 1e-3)
    curve = dict(zip(report["curve"]["thresholds"], report["curve"]["F1"]))
    assert curve[threshold] == rows["all"]["F1"]

    kinds = {kind: error["count"] for kind, error in report["errors"].items()}
    assert misses - kinds["class"] - kinds["place"] <= kinds.pop("missed") <= misses
    assert sum(kinds.values()) == false_boxes
    assert report["unlabelled_count"] == kinds["background"] + kinds["both"]
    for name in CLASSES:
        row = {c["predicted"]: c["count"] for c in report["confusions"] if c["true"] == name}
        column = sum(c["count"] for c in report["confusions"] if c["predicted"] == name)
        assert row.pop(name, 0) == expected[name, "hits"] == column - expected[name, "false_boxes"]
        assert sum(row.values()) == expected[name, "misses"]
    wrong = [image["false_boxes"] + image["misses"] for image in report["images"]]
    assert wrong == sorted(wrong, reverse=True)


@pytest.mark.parametrize("seed", range(5))
def test_lost_ap_is_what_pycocotools_gains_without_those_boxes(seed):
    objects, detections = random_scene(seed)
    matches = matched(objects, detections)
    errors = classify(matches)
    for kind in ("duplicate", "background", "both"):
        left = matches.detections[errors.kind != kind]
        rows = list(zip(*(left[key].tolist() for key in ("image", "label", "box", "score"))))
        gain = ap50(objects, rows) - ap50(objects, detections)
        assert lost_ap(matches, errors)[kind] == pytest.approx(gain, abs=1e-6)


FIRST, SECOND = [0, 0, 10, 10], [50, 0, 10, 10]
ONE_ERROR = {
    "class": [(0, 1, SECOND, 0.8)],
    "place": [(0, 0, [55, 0, 10, 10], 0.8), (0, 0, [56, 0, 10, 10], 0.95)],
    "both": [(0, 1, [55, 0, 10, 10], 0.99), (0, 0, SECOND, 0.5)],
    "duplicate": [(0, 0, FIRST, 0.8), (0, 0, SECOND, 0.5)],
    "background": [(0, 0, [25, 0, 10, 10], 0.8), (0, 0, SECOND, 0.5)],
    "missed": [],
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_scene_with_one_kind_of_error_loses_all_its_ap_to_that(kind):
    objects = [(0, 0, FIRST, 0), (0, 0, SECOND, 0), (1, 1, FIRST, 0)]
    detections = [(0, 0, FIRST, 0.9), (1, 1, FIRST, 0.9), *ONE_ERROR[kind]]
    matches, lost = matched(objects, detections), 100 - ap50(objects, detections)
    assert lost > 5
    expected = dict.fromkeys(KINDS, 0) | {kind: lost}
    assert lost_ap(matches, classify(matches)) == pytest.approx(expected)


def test_a_wrong_class_does_not_take_an_object_from_its_hit():
    objects = [(0, 0, FIRST, 0), (0, 0, SECOND, 0)]
    detections = [(0, 1, FIRST, 0.9), (0, 0, FIRST, 0.5), (0, 2, SECOND, 0.5)]
    assert confusions(matched(objects, detections)) == {(0, 0): 1, (-1, 1): 1, (0, 2): 1}


def test_the_best_threshold_lies_midway_between_false_boxes_and_hits():
    objects = [(0, 0, FIRST, 0)]
    matches = matched(objects, [(0, 0, FIRST, 0.405), (0, 0, SECOND, 0.195)])
    assert best_threshold(matches, 0.05) == (0.3, "validation", "data/val")
    assert best_threshold(matched(objects, [(0, 0, FIRST, 0.405)]), 0.38).value == 0.39
    for nothing_found in matched(objects, []), matched([], [(0, 0, FIRST, 0.9)]), matched([], []):
        assert best_threshold(nothing_found, 0.05) == (0.5, "default", None)


@pytest.mark.parametrize("seed", range(3))
def test_the_ap_of_crowds_agrees_with_pycocotools(seed):
    """Past 100 detections an image, the compiled evaluator runs where Detectron2's would not."""
    rng, limit = np.random.default_rng(seed), 200
    boxes = np.hstack([rng.integers(0, 400, (150, 2)), rng.integers(10, 90, (150, 2))])
    near = np.tile(boxes, (2, 1)) + rng.integers(0, 6, (300, 4))
    scores = rng.integers(1, 50, 300) / 64
    labels = [{"bbox": b, "bbox_mode": BoxMode.XYWH_ABS, "category_id": 0} for b in boxes.tolist()]
    record = {"image_id": 0, "file_name": "0.png", "height": 500, "width": 500}
    split = Split("crowd/val", [record | {"annotations": labels}], ["a"], ["a"])
    found = Instances((500, 500), scores=torch.tensor(scores))
    found.pred_boxes = Boxes(BoxMode.convert(near, BoxMode.XYWH_ABS, BoxMode.XYXY_ABS))
    found.pred_classes = torch.zeros(300, dtype=torch.long)
    scorer = evaluator.Evaluator(config({"TEST.DETECTIONS_PER_IMAGE": limit}), split, ["a"])
    results = evaluator.score(scorer, [(record, found)])["bbox"]
    objects = [(0, 0, box, 0) for box in boxes.tolist()]
    detections = [(0, 0, *pair) for pair in zip(near.tolist(), scores.tolist())]
    precision = 100 * pycocotools_on(objects, detections, limit).eval["precision"][:, :, 0]
    expected = precision.mean(), precision[0].mean(), precision[5].mean()
    assert [results[key] for key in ("AP", "AP50", "AP75")] == pytest.approx(expected)
