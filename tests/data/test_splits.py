import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from builders import TRAIN, VAL, build, contents, edit, write_images, write_voc
from PIL import Image

from relation_rcnn.data import FORMATS, load_dataset
from relation_rcnn.data.splits import photo_key

BOXES = TRAIN["a.jpg"]


def add(root, names):
    write_images(root, names)
    write_voc(root, dict.fromkeys(names, BOXES))


def sides(root, **options):
    splits = contents(load_dataset(root, **options))
    return {name: split for split, images in splits.items() for name in images}


@pytest.mark.parametrize("format", FORMATS)
def test_a_fifth_is_held_out(tmp_path, format):
    labels = {f"{index}.png": BOXES for index in range(100)}
    build(tmp_path, format, {"train": labels})
    if format == "yolo":
        edit(tmp_path / "data.yaml", "names:", "val: images/train\nnames:")
    dataset = load_dataset(tmp_path)
    made = contents(dataset)
    assert dataset.held_out and 8 <= len(made["val"]) <= 32
    assert made["train"] | made["val"] == labels
    assert any(f"{len(made['val'])} of the 100" in note for note in dataset.notes)
    assert made != contents(load_dataset(tmp_path, seed=1))
    whole = load_dataset(tmp_path, hold_out="none")
    assert not whole.held_out and contents(whole) == {"train": labels}


@pytest.mark.parametrize("seed", range(3))
def test_adding_removing_and_moving_images_moves_none_across_the_split(tmp_path, seed):
    draw, root, known = random.Random(seed), tmp_path / "data", {}
    for step in range(4):
        add(root, [f"{draw.random()}.{draw.choice(['png', 'jpg', 'bmp'])}" for _ in range(12)])
        for path in root.glob(f"{draw.choice(sorted(root.glob('*.xml'))).stem}.*"):
            path.unlink()
        root = root.rename(tmp_path / f"moved {step}")
        for name, side in sides(root).items():
            assert known.setdefault(name, side) == side
    assert set(known.values()) == {"train", "val"}


def test_copies_of_a_photo_stay_together(tmp_path):
    for photo in range(20):
        add(tmp_path, [f"r{photo}-x_jpg.rf.{photo * 3 + copy:032x}.png" for copy in range(3)])
        add(tmp_path, [f"c{photo}-a.png", f"c{photo}-b.png"])
        shutil.copy(tmp_path / f"c{photo}-a.png", tmp_path / f"c{photo}-b.png")
    found = {(name.split("-")[0], side) for name, side in sides(tmp_path).items()}
    assert len(found) == 40
    assert len({(photo[0], side) for photo, side in found}) == 4


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "tif"])
def test_photos_that_differ_only_in_the_middle_have_different_keys(tmp_path, suffix):
    pixels = np.random.default_rng(0).integers(0, 256, (256, 256, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / f"a.{suffix}")
    pixels[120:136, 120:136] = 0
    Image.fromarray(pixels).save(tmp_path / f"b.{suffix}")
    assert photo_key(str(tmp_path / f"a.{suffix}")) != photo_key(str(tmp_path / f"b.{suffix}"))


def test_one_photo_is_trained_on_whatever_its_side(tmp_path):
    add(tmp_path, ["a.png"])
    datasets = [load_dataset(tmp_path, seed=seed) for seed in range(30)]
    assert all(list(d.splits) == ["train"] and not d.held_out for d in datasets)
    assert {"will be held out" in d.notes[1] for d in datasets} == {True, False}
    assert all(("every box" in d.notes[1]) != ("by that chance" in d.notes[1]) for d in datasets)


def test_the_split_of_a_format_1_run(tmp_path):
    add(tmp_path, [f"{index}.png" for index in range(10)])
    made = contents(load_dataset(tmp_path, hold_out="shuffled"))
    assert list(made["val"]) == ["6.png", "9.png"]


def test_a_copy_of_a_held_out_photo_is_left_out_of_train(tmp_path):
    images = build(tmp_path, "coco") / "images"
    shutil.copy(images / "a.jpg", images / "c.jpg")
    dataset = load_dataset(tmp_path)
    assert [Path(defect.file).name for defect in dataset.defects] == ["a.jpg"]
    assert contents(dataset) == {"train": {"b.jpg": TRAIN["b.jpg"]}, "val": VAL}

    shutil.copy(images / "b.jpg", images / "d.jpg")  # nothing would be left
    dataset = load_dataset(tmp_path)
    assert [Path(defect.detail).name for defect in dataset.defects] == ["a.jpg", "b.jpg"]
    assert contents(dataset) == {"train": TRAIN, "val": VAL}


def test_a_copy_of_the_whole_training_split_is_no_validation_split(tmp_path):
    labels = {f"{index}.png": BOXES for index in range(30)}
    dataset = load_dataset(build(tmp_path, "yolo", {"train": labels, "val": labels}))
    assert dataset.held_out and sum(map(len, dataset.splits.values())) == 30
