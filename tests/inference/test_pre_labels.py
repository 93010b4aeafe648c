"""`predict --save-labels`: what it writes reads back the same, and replaces nothing."""

import filecmp
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from detectron2.structures import polygons_to_bitmask
from PIL import Image
from support import SMALL_INPUT, photo, random_boxes, run

from relation_rcnn.data import load_dataset, read_image
from relation_rcnn.data.saving import NewDataset, distinct_stems
from relation_rcnn.inference.results.pre_labels import PreLabels
from relation_rcnn.inference.sources import Source
from relation_rcnn.outputs.detections import DetectionArrays

FORMATS = ["coco", "yolo", "voc"]
QUICK = {"INPUT.MIN_SIZE_TEST": 160, "MODEL.RPN.POST_NMS_TOPK_TEST": 64}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Each file, and its name in the dataset."""
    root = tmp_path_factory.mktemp("photos")
    cat, person = (cv2.resize(photo(name), (240, 200)) for name in ("cat", "astronaut"))
    files = {
        "left/0.jpg": ("left_0.jpg", cat),
        "dataset/0.JPG": ("dataset_0.jpg", person),
        "photo 1.bmp": ("photo 1.png", cat[:, ::-1]),
        "deep.png": ("deep.png", person.astype(np.uint16) * 16),
        "classes.png": ("classes.png", np.zeros_like(cat)),
        "#turned.jpg": ("_turned.jpg", np.rot90(cat)),
    }
    for name, (_, pixels) in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        cv2.imwrite(str(root / name), pixels)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(root / "#turned.jpg").save(root / "#turned.jpg", exif=exif)
    return root, {str(root / name): saved for name, (saved, _) in files.items()}


def read_back(folder):
    dataset = load_dataset(folder, hold_out="none")
    assert not dataset.defects
    return dataset, {Path(record["file_name"]).name: record for record in dataset.splits["train"]}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("format", FORMATS)
def test_labels_read_back_as_the_detections(photos, tmp_path, format):
    root, names = photos
    blank = "classes-2.png" if format == "yolo" else "classes.png"  # beside a classes.txt
    names = names | {str(root / "classes.png"): blank}
    assert run("predict", root, "--output", tmp_path, "--save-labels", format, QUICK) == 0
    dataset, records = read_back(tmp_path / "dataset")
    assert dataset.format == format and sorted(records) == sorted(names.values())
    detections = json.loads((tmp_path / "detections.json").read_text())
    assert len(detections) >= 4 and not records[blank]["annotations"]
    for file, name in names.items():
        found, labels = [d for d in detections if d["file_name"] == file], records[name]
        for detection, label in zip(found, labels["annotations"], strict=True):
            assert dataset.classes[label["category_id"]] == detection["class_name"]
            assert label["bbox"] == pytest.approx(detection["bbox"], abs=0.011)
        # A tool that knows nothing of EXIF or of deep pixels shows what the model saw.
        shown = np.asarray(Image.open(labels["file_name"]))[..., ::-1].astype(int)
        assert abs(shown - read_image(file)).mean() < 2
    assert filecmp.cmp(records["left_0.jpg"]["file_name"], root / "left/0.jpg", shallow=False)


def test_train_learns_from_the_labels_of_the_chosen_classes(photos, tmp_path):
    flags = "--save-labels", "yolo", "--classes", "cat"
    assert run("predict", photos[0], "--output", tmp_path, *flags, QUICK) == 0
    short = SMALL_INPUT | {"SOLVER.MAX_ITER": 1, "MODEL.REFINER.ENABLED": False}
    flags = "--data", tmp_path / "dataset", "--output", tmp_path / "run"
    assert run("train", *flags, short, "DATASETS.HOLD_OUT", "none") == 0
    assert torch.load(tmp_path / "run/model_final.pth")["class_names"] == ["cat"]


def test_no_later_run_touches_a_saved_dataset(photos, tmp_path, capsys):
    command = "predict", photos[0], tmp_path, "--output", tmp_path, QUICK
    cv2.imwrite(str(tmp_path / "one.png"), np.zeros((8, 8), np.uint8))
    assert run(*command, "--save-labels", "voc") == 0
    assert "cat, " in (said := capsys.readouterr().out) and "--weights coco" in said
    (tmp_path / "dataset/Annotations/deep.xml").write_text("corrected")
    before = contents(tmp_path / "dataset")
    assert run(*command, "--save-labels", "coco") == 1
    assert "may have corrected" in capsys.readouterr().err
    assert run(*command) == 0
    assert "Images and frames: 7." in capsys.readouterr().out
    assert contents(tmp_path / "dataset") == before


def test_a_dataset_that_appears_during_the_run_is_kept_too(tmp_path):
    new = NewDataset(tmp_path / "dataset", "voc", ["a"])
    new.add("0", np.zeros((4, 4, 3), np.uint8), [], None)
    (tmp_path / "dataset").mkdir()
    (tmp_path / "dataset/theirs.xml").touch()
    new.finish()
    assert [path.name for path in (tmp_path / "dataset").iterdir()] == ["theirs.xml"]
    assert (tmp_path / "dataset-2/Annotations/0.xml").is_file()


def test_thousands_of_files_of_one_name_each_get_their_own():
    paths = [Path(f"case{index}/images/Scan.png") for index in range(5000)]
    stems = distinct_stems([Path("images_scan-2.jpg"), *paths])
    assert stems[1:3] == ["images_Scan", "images_Scan-3"]
    assert len({stem.lower() for stem in stems}) == 5001


def test_a_videos_frames_stay_on_one_side_of_the_automatic_split(tmp_path):
    labels = PreLabels(tmp_path / "dataset", "coco", videos := sources(12, ".mp4"), ["a"], (), 2)
    rng, found = np.random.default_rng(0), detections(1, 0, 1)
    for video in videos:
        for frame in range(6):
            labels.label(video, rng.integers(256, size=(100, 120, 3), dtype=np.uint8), found, frame)
    labels.finish()
    train, val = load_dataset(tmp_path / "dataset").splits.values()
    sides = [{Path(r["file_name"]).name.split(".")[0] for r in side} for side in (train, val)]
    assert len(train) + len(val) == 12 * 3 and sides[1] and not sides[0] & sides[1]


def test_a_video_is_saved_as_frames(tmp_path):
    video = cv2.VideoWriter(str(tmp_path / "a.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 5, (240, 160))
    for _ in range(3):
        video.write(cv2.resize(photo("cat"), (240, 160)))
    video.release()
    flags = "--save-labels", "yolo", "--frame-step", 2
    assert run("predict", tmp_path / "a.avi", "--output", tmp_path / "out", *flags, QUICK) == 0
    _, records = read_back(tmp_path / "out/dataset")
    assert list(records) == ["a.frame-000000.jpg", "a.frame-000002.jpg"]
    assert all(record["annotations"] for record in records.values())


def sources(count, suffix):
    return [Source(Path(f"{index}{suffix}"), Path()) for index in range(count)]


def detections(count, seed, classes):
    boxes = random_boxes(count, seed, 95).numpy()
    return DetectionArrays((100, 120), boxes, np.ones(count), np.arange(count) % classes)


def saved(folder, format, names, found):
    (source,) = sources(1, ".mp4")
    labels = PreLabels(folder, format, [source], names)
    labels.label(source, np.zeros((100, 120, 3), np.uint8), found, 0)
    labels.finish()
    dataset, records = read_back(folder)
    return dataset, next(iter(records.values()))["annotations"]


@pytest.mark.parametrize("format", FORMATS)
def test_class_names_stay_text(tmp_path, format):
    names = ["<b>&amp;", "no", "ratio 1:2", "#3", "007", "鱼", "background"]
    dataset, labels = saved(tmp_path, format, names, detections(7, 0, 7))
    assert [dataset.classes[label["category_id"]] for label in labels] == names


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_masks_read_back_with_their_parts_and_holes(tmp_path, format):
    for seed in range(20):
        noise = np.random.default_rng(seed).normal(size=(4, 5))
        mask = cv2.resize(noise, (120, 100), interpolation=cv2.INTER_CUBIC) > 0
        mask[40:60, 50:70], mask[45:55, 55:65] = True, False
        found = detections(1, seed, 1)
        found.masks = mask[None]
        _, (label,) = saved(tmp_path / str(seed), format, ["a"], found)
        drawn = polygons_to_bitmask(label["segmentation"], 100, 120)
        assert (drawn & mask).sum() > 0.95 * (drawn | mask).sum() and not drawn[46:54, 56:64].any()


def test_coco_keeps_keypoints_and_an_empty_mask_becomes_its_box(tmp_path):
    found = detections(1, 0, 1)
    found.masks = np.zeros((1, 100, 120), bool)
    found.keypoints = np.array([[[10.5, 20.25, 0.9], [30, 40, 0.01]]])
    _, (label,) = saved(tmp_path, "coco", ["a"], found)
    assert label["keypoints"][:3] == [10.5, 20.25, 2] and label["keypoints"][5] == 0
    assert label["area"] == pytest.approx(label["bbox"][2] * label["bbox"][3], abs=0.01)
