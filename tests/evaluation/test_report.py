"""report.html and report.json, and the threshold that they use."""

import json
import os
import shutil
from html.parser import HTMLParser

import cv2
import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, BoxMode, Instances
from support import ROOT, config, results_in, run

import relation_rcnn
from relation_rcnn.data.named_splits import Split
from relation_rcnn.errors import InputError
from relation_rcnn.evaluation.evaluator import Evaluator, score
from relation_rcnn.evaluation.reports import write_reports

STORED = ROOT / "tests/checkpoints/format_1"


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, classes):
        return sum(attributes.get("class") == classes for _, attributes in self.elements)


def report_on(folder, classes, images):
    """`images` gives each file's objects, as (class, x), and detections, as (class, x, score)."""
    records, detections = [], []
    for name, (objects, found) in images.items():
        (folder / name).write_bytes(cv2.imencode(".png", np.zeros((90, 200, 3), np.uint8))[1])
        boxes = [
            {"bbox": [x, 40, 20, 20], "bbox_mode": BoxMode.XYWH_ABS, "category_id": label}
            for label, x in objects
        ]
        record = {"file_name": str(folder / name), "height": 90, "width": 200}
        records.append(record | {"image_id": len(records), "annotations": boxes})
        labels, x, scores = torch.tensor(found, dtype=torch.float32).reshape(-1, 3).T
        corners = Boxes(torch.stack([x, 0 * x + 40, x + 20, 0 * x + 60], dim=1))
        fields = {"pred_boxes": corners, "scores": scores, "pred_classes": labels.long()}
        detections.append(Instances((90, 200), **fields))
    evaluator = Evaluator(config(), Split("data/val", records, classes, classes), classes)
    score(evaluator, zip(records, detections))
    write_reports(folder, [evaluator])
    return json.loads((folder / "report.json").read_bytes()), Page(folder)


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """Matplotlib takes most of a small report's time, and other tests cover its files."""
    monkeypatch.setattr("relation_rcnn.evaluation.plots._save", lambda *_: None)


def test_the_page_shows_the_worst_image_first_and_names_stay_text(tmp_path):
    classes = ["<script>a()</script>", '{{ 7 * 7 }} "魚" &amp; $x^$']
    worst = "<img src=x onerror=a()>.png"
    images = {
        "right.png": ([(0, 10)], [(0, 10, 0.3)]),
        os.fsdecode(b"caf\xe9.png"): ([(1, 10), (1, 60)], [(1, 10, 0.3)]),
        worst: ([(0, 10), (1, 60)], [(0, 10, 0.9), (0, 60, 0.8), (1, 150, 0.7), (1, 110, 0.1)]),
    }
    report, page = report_on(tmp_path, classes, images)
    assert [image["index"] for image in report["images"]] == [2, 1, 0]
    assert 0.1 < report["confidence"]["threshold"] <= 0.3
    assert [(row["precision"], row["recall"]) for row in report["classes"]] == [
        (66.667, 100),
        (50, 33.333),
    ]
    (unlabelled,) = report["unlabelled"]
    assert (unlabelled["class"], unlabelled["bbox"]) == (classes[1], [150, 40, 20, 20])
    assert results_in(tmp_path)["confidence"] == report["confidence"]

    assert [page.count(f"box {outcome}") for outcome in ("hit", "false", "miss")] == [2, 3, 2]
    assert f"{classes[0]} 0.80, labelled {classes[1]}" in page.text
    assert f"1. {worst}" in page.text and r"2. caf\udce9.png" in page.text
    assert "right.png" not in page.text and str(tmp_path) not in page.text
    assert not {"script", "img", "link"} & {tag for tag, _ in page.elements}
    links = [value for _, a in page.elements for key, value in a.items() if key in ("href", "src")]
    assert all(link.startswith(("#", "data:image/jpeg")) for link in links)


@pytest.mark.parametrize(
    "objects, found, rates, missed",
    [
        ([(0, 9)], [], (None, 0), 100),
        ([], [(0, 9, 0.9)], (0, None), None),
        ([], [], (None,) * 2, None),
    ],
)
def test_a_report_with_no_hits(tmp_path, objects, found, rates, missed):
    report, page = report_on(tmp_path, ["cat"], {"a.png": (objects, found)})
    assert (report["confidence"]["precision"], report["confidence"]["recall"]) == rates
    assert report["errors"]["missed"]["lost_AP50"] == missed
    assert "0.5 or more: the default" in page.text and "nan" not in page.text.split()


def test_a_name_that_the_data_repeats_is_one_class(tmp_path):
    report, _ = report_on(tmp_path, ["cell", "cell"], {"a.png": ([(1, 9)], [(1, 9, 0.9)])})
    assert [(row["name"], row["F1"], row["AP"]) for row in report["classes"]] == [
        ("cell", 100, 100)
    ]


def test_the_page_has_a_bounded_number_of_photos_and_boxes(tmp_path):
    images = {f"{index}.png": ([(0, 0)], [(0, 90, 0.9)]) for index in range(30)}
    report, page = report_on(tmp_path, ["cat"], images | {"crowd.png": ([(0, 5)] * 600, [])})
    assert (len(report["images"]), len(report["unlabelled"])) == (31, 30)
    assert (page.count("photo"), page.count("box miss")) == (2 * 24, 500 + 23)
    assert "not drawn: 100" in page.text


def test_the_test_split_gets_the_threshold_of_the_validation_split(tmp_path, capsys):
    data, labels = tmp_path / "data", json.loads((STORED / "data/labels.json").read_text())
    for split, start in ("val", 0), ("test", 7):
        (data / split).mkdir(parents=True)
        images = labels["images"][start : start + 4]
        for image in images:
            shutil.copy(STORED / "data" / image["file_name"], data / split)
        ids = [image["id"] for image in images]
        boxes = [box for box in labels["annotations"] if box["image_id"] in ids]
        part = {"images": images, "annotations": boxes if split == "val" else boxes[:1]}
        (data / split / "labels.json").write_text(json.dumps(labels | part))
    output = tmp_path / "eval"
    given = {"weights": STORED / "model.pth", "data": data, "output": output}

    def chosen(results):
        return [results["confidence"][key] for key in ("threshold", "chosen_by", "chosen_on")]

    val = relation_rcnn.evaluate(**given)
    assert val["bbox"]["AP"] == results_in(output)["bbox"]["AP"] > 0
    assert "best F1 on data/val, these same images" in Page(output).text
    test = relation_rcnn.evaluate(**given, split="test")
    assert chosen(test) == chosen(val) == [val["confidence"]["threshold"], "validation", "data/val"]
    assert json.loads((output / "report.json").read_text())["best_threshold_here"] != chosen(val)[0]
    for text in Page(output).text, capsys.readouterr().out:
        assert "best F1 on data/val, the validation images" in text

    flags = [word for name, value in given.items() for word in (f"--{name}", value)]
    assert run("eval", *flags, "--split", "test", "--confidence-threshold", 0) == 0
    assert chosen(results_in(output)) == [0, "user", None]
    assert results_in(output)["bbox"]["AP"] == test["bbox"]["AP"]
    assert "keeps no score under" in capsys.readouterr().out
    shutil.rmtree(data / "val")
    assert chosen(relation_rcnn.evaluate(**given, split="test")) == [0.5, "default", None]


@pytest.mark.parametrize("value", [30, -0.1, float("nan"), "high"])
def test_a_threshold_that_is_no_score_is_refused(value):
    with pytest.raises(InputError, match="--confidence-threshold"):
        relation_rcnn.evaluate(confidence_threshold=value)
