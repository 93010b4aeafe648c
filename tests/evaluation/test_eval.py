import json

import cv2
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import (
    NARROW,
    ROOT,
    STOCK,
    config,
    results_in,
    run,
    save_as_zoo,
    seeded_model,
    write_shapes,
)


def ap(folder):
    return results_in(folder)["bbox"]["AP"]


def test_eval_repeats_the_result_and_leaves_the_run_alone(trained, shapes):
    before = (trained / "results.json").stat().st_mtime_ns
    assert (
        run("eval", "--data", shapes, "--weights", trained / "model_final.pth", "--output", trained)
        == 0
    )
    assert ap(trained / "eval") == pytest.approx(ap(trained), abs=0.01)
    assert (trained / "results.json").stat().st_mtime_ns == before
    assert results_in(trained / "eval")["confidence"] == results_in(trained)["confidence"]
    assert "best F1 on" in (trained / "report.html").read_text(encoding="utf-8")


def test_eval_matches_classes_by_name(trained, tmp_path, capsys):
    data = write_shapes(tmp_path / "data")
    for file in data.glob("*/*.json"):
        content = json.loads(file.read_text())
        for item, key in [(c, "id") for c in content["categories"]] + [
            (a, "category_id") for a in content["annotations"]
        ]:
            item[key] = 70 - 30 * item[key]
        file.write_text(json.dumps(content))
    assert (
        run("eval", "--data", data, "--weights", trained / "model_final.pth", "--output", tmp_path)
        == 0
    )
    assert ap(tmp_path) == pytest.approx(ap(trained), abs=0.01)
    assert run("eval", "--data", data, "--output", tmp_path) == 1
    assert "no class name in common" in capsys.readouterr().err


def test_eval_says_what_it_scored_and_pycocotools_agrees(trained, tmp_path):
    data = write_shapes(tmp_path / "data", classes=("DISC", "Square", "ring"), first_id=7)
    file = data / "val/_annotations.coco.json"
    content = json.loads(file.read_text())
    for key, entries in ("id", content["images"]), ("image_id", content["annotations"]):
        for entry in entries:
            entry[key] = f"photo {9 - entry[key]}"
    file.write_text(json.dumps(content))
    weights = trained / "model_final.pth"
    assert run("eval", "--data", data, "--weights", weights, "--output", tmp_path) == 0
    covered = results_in(tmp_path)["coverage"]
    assert (covered["classes_scored"], covered["category_ids"]) == (["DISC", "Square"], [7, 8])
    assert (covered["classes_not_in_model"], covered["objects_not_scored"]) == (["ring"], 4)

    truth = COCO(file)
    scorer = COCOeval(truth, truth.loadRes(str(tmp_path / "coco_instances_results.json")), "bbox")
    scorer.params.catIds = covered["category_ids"]
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    assert 10 < ap(tmp_path) == pytest.approx(100 * scorer.stats[0])

    blind = {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": 1.0}
    assert run("eval", "--data", data, "--weights", weights, "--output", tmp_path, blind) == 0
    nothing = truth.loadRes(str(tmp_path / "coco_instances_results.json"))
    assert ap(tmp_path) == 0 and [found["score"] for found in nothing.anns.values()] == [0]


def test_eval_keeps_what_it_replaces(tmp_path, capsys):
    stored = ROOT / "tests/checkpoints/format_1"
    flags = "eval", "--data", stored / "data", "--weights", stored / "model.pth", "--output"
    older = ["coco_instances_results_2.json", "results.json"]
    for name in older:
        (tmp_path / name).write_text("older")
    assert run(*flags, tmp_path) == run(*flags, tmp_path) == 0
    kept = {path.name: path.read_text() for path in tmp_path.glob("earlier/*/*")}
    assert kept == dict.fromkeys(older, "older") and ap(tmp_path) > 0
    assert capsys.readouterr().out.count(f"now in {tmp_path / 'earlier/run'}") == 1
    truth = COCO(tmp_path / "coco_ground_truth.json")
    scorer = COCOeval(truth, truth.loadRes(str(tmp_path / "coco_instances_results.json")), "bbox")
    scorer.evaluate(), scorer.accumulate(), scorer.summarize()
    assert ap(tmp_path) == pytest.approx(100 * scorer.stats[0])
    (tmp_path / "upgrade.json").write_text("{}")
    (tmp_path / "results.json").write_text("the upgrade's")
    assert run(*flags, tmp_path) == 0
    assert (tmp_path / "results.json").read_text() == "the upgrade's" and ap(tmp_path / "eval") > 0


def test_eval_on_tiles_finds_what_shrinking_loses(tmp_path):
    stored, data = ROOT / "tests/checkpoints/format_1", tmp_path / "data"
    labels = json.loads((stored / "data/labels.json").read_text())
    image = labels["images"][0]
    pixels = cv2.imread(str(stored / "data" / image["file_name"]))
    height, width = pixels.shape[:2]
    data.mkdir()
    large = cv2.copyMakeBorder(pixels, 0, 3 * height, 0, 3 * width, cv2.BORDER_CONSTANT)
    cv2.imwrite(str(data / image["file_name"]), large)
    labels["images"] = [image | {"height": 4 * height, "width": 4 * width}]
    labels["annotations"] = [a for a in labels["annotations"] if a["image_id"] == image["id"]]
    (data / "labels.json").write_text(json.dumps(labels))
    flags = "eval", "--data", data, "--weights", stored / "model.pth", "--output"
    assert run(*flags, tmp_path / "whole") == run(*flags, tmp_path / "tiled", "--tile") == 0
    assert ap(tmp_path / "tiled") > ap(tmp_path / "whole") + 20


def test_eval_maps_nameless_weights_as_detectron2_does(tmp_path, capsys):
    data = write_shapes(tmp_path / "data")
    for file in data.glob("*/*.json"):
        content = json.loads(file.read_text())
        for category in content["categories"]:
            category["supercategory"] = "shapes"
        content["categories"].insert(0, {"id": 0, "name": "shapes", "supercategory": "none"})
        file.write_text(json.dumps(content))
    weights = save_as_zoo(seeded_model(config(STOCK)), tmp_path / "stock.pkl")
    assert run("eval", "--data", data, "--weights", weights, "--output", tmp_path, NARROW) == 0
    assert "0 = shapes, 1 = disc, 2 = square" in capsys.readouterr().out
