import json
import random
import re

import pytest
from builders import (
    CLASSES,
    SPLITS,
    TRAIN,
    VAL,
    build,
    coco_document,
    contents,
    edit,
    write,
    write_coco,
    write_images,
    write_labelme,
    write_voc,
    write_yolo,
)

from relation_rcnn.data import FORMATS, canonical_split, load_dataset, reindex

WRITERS = {"coco": write_coco, "yolo": write_yolo, "voc": write_voc, "labelme": write_labelme}


@pytest.mark.parametrize(
    "format, images, labels",
    [
        ("coco", "{}2017", "annotations/instances_{}2017.json"),
        ("coco", "images/{}2017", "annotations/instances_{}2017.json"),
        ("coco", "{}", "{}/_annotations.coco.json"),
        ("coco", "images/{}", "annotations/instances_{}.json"),
        ("coco", "{}/data", "{}/labels.json"),
        ("coco", "{}/images", "annotations/{}.json"),
        ("coco", "photos", "pets_{}.json"),
        ("yolo", "images/{}", "labels/{}"),
        ("yolo", "{}/images", "{}/labels"),
        ("yolo", "obj_{}_data", "obj_{}_data"),
        ("voc", "{}", "{}"),
        ("voc", "{}/images", "{}/annotations"),
        ("voc", "images/{}", "annotations/{}"),
        ("labelme", "{}", "{}"),
        ("labelme", "images/{}", "annotations/{}"),
    ],
)
def test_layouts(tmp_path, format, images, labels):
    root = tmp_path / "données 猫"
    for split, boxes in SPLITS.items():
        write_images(root / images.format(split), boxes)
        WRITERS[format](root / labels.format(split), boxes)
    write(root / "classes.txt", "cat\ndog\n")
    dataset = load_dataset(root)
    assert (dataset.format, dataset.classes, dataset.defects) == (format, CLASSES, [])
    assert contents(dataset) == SPLITS


@pytest.mark.parametrize("seed", range(5))
def test_every_format_gives_the_same_random_labels(tmp_path, seed):
    draw = random.Random(seed)

    def boxes():
        corners = draw.sample([(x, y) for x in range(32) for y in range(16)], draw.randint(2, 6))
        return [
            (CLASSES[i % 2], x, y, draw.randint(1, 32), draw.randint(1, 16))
            for i, (x, y) in enumerate(corners)
        ]

    splits = {s: {f"{s} é{i}.{'JPG' if i else 'png'}": boxes() for i in range(3)} for s in SPLITS}
    for format in FORMATS:
        assert contents(load_dataset(build(tmp_path / format, format, splits))) == splits


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n \n"),
        lambda text: text.replace(" ", "\t"),
        lambda text: re.sub(r"(?<![\d.])(\d+)(?![\d.])", r"\1.0", text),
        lambda text: re.sub(r"(?<= )(\d+)(?=,?\n|:)", r'"\1"', text),
        lambda text: re.sub(r"(\w\.jpg|images)(/|(?=[\"<])(?<=g))", windows_path, text),
    ],
    ids=["bom", "crlf", "blank lines", "tabs", "floats", "strings", "windows paths"],
)
def test_files_as_people_save_them(tmp_path, format, resave):
    clean = load_dataset(build(tmp_path, format))
    for path in tmp_path.rglob("*"):
        if path.suffix in (".json", ".txt", ".xml", ".yaml"):
            text = resave(path.read_text())
            write(path, text.replace("\\", "\\\\") if path.suffix == ".json" else text)
    resaved = load_dataset(tmp_path)
    assert (contents(resaved), resaved.notes) == (contents(clean), clean.notes)


def windows_path(match):
    return "C:\\Users\\me\\" + match[0].replace("/", "\\")


def test_record(tmp_path):
    document = coco_document({"b.jpg": TRAIN["b.jpg"]})
    document["images"][0]["id"] = document["annotations"][0]["image_id"] = 77
    document["annotations"][0].update(iscrowd=1, area=50)
    write_images(tmp_path / "valid", ["b.JPG"])
    write(tmp_path / "valid/_annotations.coco.json", json.dumps(document))
    dataset = load_dataset(tmp_path / "valid/_annotations.coco.json")
    box = {"bbox": [0, 0, 8, 8], "bbox_mode": 1, "category_id": 1, "iscrowd": 1, "area": 50}
    file = str(tmp_path / "valid/b.JPG")
    record = {"file_name": file, "height": 32, "width": 64, "image_id": 77, "annotations": [box]}
    record.update(source_id=77, category_ids={"cat": 1, "dog": 2})
    assert dataset.splits == {"val": [record]}


def test_one_json_file_is_not_split(tmp_path):
    dataset = load_dataset(build(tmp_path, "coco") / "annotations/train.json")
    assert contents(dataset) == {"train": TRAIN}


def test_two_formats(tmp_path):
    build(build(tmp_path, "coco"), "yolo")
    assert "as COCO JSON. It also holds YOLO: --format yolo" in load_dataset(tmp_path).notes[0]
    assert load_dataset(tmp_path, "yolo").format == "yolo"


@pytest.mark.parametrize("parent", ["pets", "dog"])
def test_classes_match_by_name_and_the_parent_goes(tmp_path, parent):
    def categories(**ids):
        children = [{"id": id, "name": n, "supercategory": parent} for n, id in ids.items()]
        return [{"id": 0, "name": parent, "supercategory": "none"}, *children]

    build(tmp_path, "coco")
    write_coco(tmp_path / "annotations/train.json", TRAIN, categories(dog=9, cat=3, owl=12))
    write_coco(tmp_path / "annotations/val.json", VAL, categories(dog=1, cat=2))
    dataset = load_dataset(tmp_path)
    assert dataset.classes == ["cat", "dog", "owl"]
    assert dataset.categories == [parent, "cat", "dog", "owl"]
    assert contents(dataset) == SPLITS


def test_images_of_one_name_stay_in_their_folders(tmp_path):
    for split, folders in {"train": ["x", "val"], "val": ["y", "train"]}.items():
        labels = {f"{folder}/1.jpg": TRAIN["a.jpg"] for folder in folders}
        write_images(tmp_path / "images", labels)
        write_coco(tmp_path / f"{split}.json", labels)
    files = [record["file_name"] for record in load_dataset(tmp_path).splits["val"]]
    assert files == [str(tmp_path / "images" / name) for name in ("train/1.jpg", "y/1.jpg")]


def test_roboflow_yaml_reads_its_own_folders(tmp_path):
    for root in (tmp_path, tmp_path / "export"):
        for split, labels in {"train": TRAIN, "valid": VAL}.items():
            write_images(root / split / "images", labels)
            write_yolo(root / split / "labels", labels)
    paths = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    write(root / "data.yaml", paths + "nc: 2\nnames: [no, 007]")
    dataset = load_dataset(root / "data.yaml")
    assert dataset.classes == ["no", "007"]
    assert dataset.source_names == {"train": "train", "val": "valid"}
    assert dataset.splits["train"][0]["file_name"] == str(root / "train/images/a.jpg")


def test_darknet_lists(tmp_path):
    write_images(tmp_path / "obj", TRAIN | VAL)
    write_yolo(tmp_path / "obj", TRAIN | VAL)
    write(tmp_path / "obj.names", "cat\ndog")
    write(tmp_path / "train.txt", "data/obj/a.jpg\ndata/obj/b.jpg")
    write(tmp_path / "valid.txt", "D:\\data\\obj\\c.jpg\n./obj/d.jpg")
    assert contents(load_dataset(tmp_path)) == SPLITS


def test_yolo_polygons_and_poses(tmp_path):
    build(tmp_path, "yolo", {"val": {"c.jpg": []}})
    write(tmp_path / "labels/val/c.txt", "1 0.25 0.25 0.75 0.25 0.25 0.75")
    dataset = load_dataset(tmp_path)
    (box,) = dataset.splits["val"][0]["annotations"]
    assert dataset.has_masks and box["segmentation"] == [[16, 8, 48, 8, 16, 24]]
    assert (box["bbox"], box["area"]) == ([16, 8, 32, 16], 256)
    edit(tmp_path / "data.yaml", "names:", "kpt_shape: [2, 2]\nnames:")
    write(tmp_path / "labels/val/c.txt", "1 0.5 0.5 0.5 0.5 0.25 0.75 0 0")
    dataset = load_dataset(tmp_path)
    assert dataset.splits["val"][0]["annotations"][0]["keypoints"] == [16, 24, 2, 0, 0, 0]
    assert dataset.keypoint_names == ["0", "1"] and not dataset.has_masks


def test_voc_difficult_parts_and_a_stale_filename(tmp_path):
    path = build(tmp_path, "voc") / "Annotations/c.xml"
    edit(path, "<difficult>0", "<part><name>head</name></part><difficult>1")
    edit(path, "c.jpg", "a.jpg")
    dataset = load_dataset(tmp_path)
    assert contents(dataset) == SPLITS
    assert dataset.splits["val"][0]["annotations"][0]["iscrowd"] == 1


@pytest.mark.parametrize("format, label", [("yolo", "labels/val/d.txt"), ("voc", "*/d.xml")])
def test_an_image_with_no_label_file_is_background(tmp_path, format, label):
    next(build(tmp_path, format).glob(label)).unlink()
    dataset = load_dataset(tmp_path)
    assert contents(dataset) == SPLITS
    assert "1 x image with no label file (kept as background)" in dataset.notes


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("extra", [{}, {"train": TRAIN}])
def test_trainval_does_not_leak(tmp_path, format, extra):
    build(tmp_path, format, {"trainval": TRAIN | VAL, "val": VAL, **extra})
    images = tmp_path / "images" if format == "yolo" else tmp_path
    for name in VAL if format in ("yolo", "labelme") else ():
        (images / "trainval" / name).unlink()
        (images / "trainval" / name).symlink_to(images / "val" / name)
    assert contents(load_dataset(tmp_path)) == SPLITS


def test_canonical_split():
    names = ["valid", "Validation", "val2017", "training", "Test", "test-dev", "valley"]
    expected = ["val", "val", "val", "train", "test", "test-dev", "valley"]
    assert [canonical_split(name) for name in names] == expected


def test_reindex(tmp_path):
    records = load_dataset(build(tmp_path, "coco")).splits["train"]
    moved = reindex(records, CLASSES, ["owl", "hen", "cat"])
    assert [[a["category_id"] for a in r["annotations"]] for r in moved] == [[2], []]
    assert [a["category_id"] for a in records[0]["annotations"]] == [0, 1]


def test_aquarium_is_the_same_in_both_forms(real_data):
    coco, yolo = (load_dataset(real_data / "aquarium", format) for format in ("coco", "yolo"))
    assert coco.classes == yolo.classes
    assert coco.source_names == yolo.source_names
    for split, records in coco.splits.items():
        for first, second in zip(records, yolo.splits[split], strict=True):
            for a, b in zip(first.pop("annotations"), second.pop("annotations"), strict=True):
                assert a["category_id"] == b["category_id"]
                assert a["bbox"] == pytest.approx(b["bbox"], abs=0.011)  # the JSON has 2 decimals
            assert first.items() >= second.items()


@pytest.mark.parametrize(
    "name, classes, sizes", [("bccd", 3, [205, 87, 72]), ("coco", 80, [50, 50])]
)
def test_public_datasets(real_data, name, classes, sizes):
    dataset = load_dataset(real_data / name)
    assert len(dataset.classes) == classes
    assert [len(records) for records in dataset.splits.values()] == sizes


@pytest.mark.parametrize(
    "format, images, labels",
    [
        ("coco", "images/default", "annotations/instances_default.json"),
        ("yolo", "images", "labels"),
        ("voc", "JPEGImages", "Annotations"),
        ("voc", ".", "."),
    ],
)
def test_layouts_with_no_splits(tmp_path, format, images, labels):
    write_images(tmp_path / images, TRAIN | VAL)
    WRITERS[format](tmp_path / labels, TRAIN | VAL)
    write(tmp_path / "classes.txt", "cat\ndog")
    write(tmp_path / "ImageSets/Main/default.txt", "a\nb\nc\nd")
    assert contents(load_dataset(tmp_path, hold_out="none")) == {"train": TRAIN | VAL}
