"""Datasets that users register in Detectron2's catalogue."""

import json
import random
from itertools import count

import numpy as np
import pytest
from builders import CLASSES, HEIGHT, TRAIN, WIDTH, build, write_images
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_coco_instances, register_pascal_voc
from detectron2.structures import BoxMode
from pycocotools import mask as coco_mask

from relation_rcnn import InputError
from relation_rcnn.checkpoints.settings import default_config
from relation_rcnn.data.named_splits import Datasets

NAMES = (f"registered_{number}" for number in count())
BOX = {"bbox": [8, 4, 24, 12], "bbox_mode": BoxMode.XYXY_ABS, "category_id": 0}


def register(records, classes=CLASSES, **metadata):
    name = next(NAMES)
    DatasetCatalog.register(name, lambda: records)
    MetadataCatalog.get(name).set(thing_classes=list(classes), **metadata)
    return name


def split_of(name):
    return Datasets(default_config()).test(name)[0]


def ground_truth(name):
    with open(MetadataCatalog.get(split_of(name).for_scoring().register()).json_file) as file:
        return json.load(file)


@pytest.fixture
def image(tmp_path):
    write_images(tmp_path, ["a.jpg"])
    return {"file_name": tmp_path / "a.jpg"}


def test_every_bbox_mode_gives_the_same_boxes(image):
    rng = random.Random(0)
    for _ in range(20):
        x, y, w, h = (rng.uniform(1, 15) for _ in range(4))
        scale = np.array([WIDTH, HEIGHT] * 2)
        forms = [
            (BoxMode.XYWH_ABS, (x, y, w, h)),
            (0, np.array([x, y, x + w, y + h], np.float32)),
            (BoxMode.XYWH_REL, list([x, y, w, h] / scale)),
            (BoxMode.XYXY_REL, [x, y, x + w, y + h] / scale),
            (BoxMode.XYWHA_ABS, [x + w / 2, y + h / 2, h, w, 90]),
        ]
        boxes = [{"bbox": b, "bbox_mode": m, "category_id": np.int64(1)} for m, b in forms]
        found = ground_truth(register([image | {"annotations": boxes}]))["annotations"]
        np.testing.assert_allclose([box["bbox"] for box in found], [[x, y, w, h]] * 5, atol=1e-4)


def test_a_mapper_gets_the_records_as_they_were_registered(image):
    name = register([image | {"annotations": [BOX], "depth": "a.npy"}])
    split = split_of(name)
    assert split.objects[0]["bbox"] == [8, 4, 16, 8] and split.records[0]["depth"] == "a.npy"
    assert split.for_scoring().register() != name
    assert DatasetCatalog.get(split.register())[0]["annotations"][0]["bbox"] == [8, 4, 24, 12]
    assert MetadataCatalog.get(name).get("json_file") is None


@pytest.mark.parametrize(
    "given, expected",
    [(["b", "a"], ["b", "a"]), (np.array([7, 3]), [7, 3]), ([1, 1], [0, 1]), ([1, None], [0, 1])],
)
def test_image_ids_are_kept_where_they_tell_the_images_apart(image, given, expected):
    images = ground_truth(register([image | {"image_id": own} for own in given]))["images"]
    assert [(each["id"], each["width"]) for each in images] == [(own, WIDTH) for own in expected]


def test_each_form_of_a_mask_has_the_same_area(image):
    pixels = np.zeros((HEIGHT, WIDTH), bool)
    pixels[4:12, 8:16] = True
    polygon = np.array([8, 4, 16, 4, 16, 12, 8, 12])
    forms = [pixels, coco_mask.encode(np.asfortranarray(pixels, "u1")), [polygon], [list(polygon)]]
    name = register([image | {"annotations": [BOX | {"segmentation": mask} for mask in forms]}])
    assert [box["area"] for box in ground_truth(name)["annotations"]] == [64] * 4


@pytest.mark.parametrize(
    "change, words",
    [
        ({"annotations": [BOX | {"category_id": 2}]}, "a.jpg.*category_id 2 is not an index"),
        ({"annotations": [BOX | {"bbox": [30, 4, 8, 8]}]}, "negative size .* XYXY_ABS"),
        ({"annotations": [BOX | {"bbox": [1, 2, np.nan, 4]}]}, "is not a box"),
        ({"annotations": [{"bbox": [1, 2, 3, 4], "category_id": 0}]}, "'bbox_mode' is missing"),
        ({"annotations": [BOX | {"keypoints": [1] * n} for n in (3, 6)]}, "bad keypoints"),
        ({"width": HEIGHT, "height": WIDTH}, "is 64 x 32, but the dataset"),
        ({"file_name": "gone.jpg"}, "missing image"),
    ],
)
def test_a_bad_record_is_named(image, change, words):
    with pytest.raises(InputError, match=words):
        ground_truth(register([image | change]))


@pytest.mark.parametrize("flaw", [None, "area", "iscrowd", "info"])
def test_a_dataset_from_coco_json_is_scored_against_that_file_if_it_can_be(shapes, tmp_path, flaw):
    name, file = next(NAMES), tmp_path / "labels.json"
    text = (shapes / "val/_annotations.coco.json").read_text()
    file.write_text(text.replace(f'"{flaw}"', '"other"'))
    register_coco_instances(name, {}, str(file), str(shapes / "val"))
    truth, whole = ground_truth(name), json.loads(text)
    assert (truth == whole) == (flaw is None)
    for field in ("bbox", "area", "iscrowd"):
        assert [a[field] for a in truth["annotations"]] == [a[field] for a in whole["annotations"]]


def test_detectron2s_voc_loader_works_on_every_build(tmp_path):
    name = next(NAMES)
    register_pascal_voc(name, str(build(tmp_path, "voc")), "train", 2007, CLASSES)
    truth = ground_truth(name)
    assert [image["id"] for image in truth["images"]] == ["a", "b"]
    expected = [[x - 1, y - 1, w + 1, h + 1] for boxes in TRAIN.values() for _, x, y, w, h in boxes]
    assert [box["bbox"] for box in truth["annotations"]] == expected  # it counts pixels from 1
    assert "str" not in vars(np)
