"""Labels are read as the tool that wrote them meant, or refused by cause."""

import base64
import io
import json
import random
import re
import shutil

import pytest
from builders import (
    SPLITS,
    TRAIN,
    VAL,
    build,
    coco_document,
    contents,
    edit,
    labelme_shape,
    write,
    write_coco,
    write_images,
    write_labelme,
    write_shapes_file,
    write_voc,
    write_yolo,
)
from PIL import Image
from pycocotools import mask as coco_mask

from relation_rcnn.cli import main
from relation_rcnn.data import FORMATS, load_dataset

NAMING_A_CAT = ("val.json", "c.xml", "c.json")
BRUSHED = {"iscrowd": 1, "segmentation": {"size": [32, 64], "counts": [0, 8, 2040]}}


@pytest.fixture
def check(tmp_path, tmp_path_factory, capsys):
    """Run the command on `tmp_path`, and return what it printed."""

    def run(status=0):
        output = str(tmp_path_factory.mktemp("check"))
        assert main(["check", "--data", str(tmp_path), "--output", output]) == status
        return capsys.readouterr().out

    return run


def annotations(root, split="train"):
    return [box for record in load_dataset(root).splits[split] for box in record["annotations"]]


def change_coco(root, *changes):
    document = coco_document(TRAIN)
    for annotation, change in zip(document["annotations"], changes):
        annotation.update(change)
    write(build(root, "coco") / "annotations/train.json", json.dumps(document))


def yolo_lines(root, *lines, yaml=""):
    build(root, "yolo", {"val": {"c.jpg": []}})
    edit(root / "data.yaml", "names:", f"{yaml}\nnames:")
    write(root / "labels/val/c.txt", "\n".join(lines))
    return root


@pytest.mark.parametrize(
    "change, expected",
    [
        ({"bbox": [8, 14, 16, 4], "attributes": {"rotation": 90.0}}, [14, 8, 4, 16]),
        ({"bbox": [8, 8, 10, 10], "attributes": {"rotation": 315}}, [5.93, 5.93, 14.14, 14.14]),
        ({"bbox": [12, 8, 36, 24], "bbox_mode": 0}, [12, 8, 24, 16]),
        ({"bbox": [12, 8, 36, 24], "bbox_mode": "BoxMode.XYXY_ABS"}, [12, 8, 24, 16]),
        ({"bbox": [12, 8, 36, 24], "bbox_mode": 1}, [12, 8, 36, 24]),
        ({"bbox": [16, 16, 16, 4, -90], "bbox_mode": 4}, [14, 8, 4, 16]),
    ],
)
def test_coco_rotation_and_box_modes(tmp_path, check, change, expected):
    change_coco(tmp_path, change)
    check()
    assert annotations(tmp_path)[0]["bbox"] == pytest.approx(expected, abs=0.01)


def test_voc_rotation_and_declared_encoding(tmp_path, check):
    path = build(tmp_path, "voc") / "Annotations/b.xml"
    turned = "<attribute><name>rotation</name><value>90.0</value></attribute>"
    edit(
        path,
        "<ymax>8</ymax></bndbox>",
        f"<ymax>16</ymax></bndbox><attributes>{turned}</attributes>",
    )
    text = path.read_text().replace("dog", "螺母")
    path.write_bytes(text.encode("gbk"))
    assert "save it as UTF-8" in check(1)
    path.write_bytes(text.replace("?>", ' encoding="gb2312"?>').encode("gbk"))
    assert contents(load_dataset(tmp_path))["train"]["b.jpg"] == [("螺母", 0, 4, 12, 8)]


@pytest.mark.parametrize(
    "changes, crowds",
    [
        ([BRUSHED] * 3, [0, 0, 0]),
        ([{**BRUSHED, "attributes": {"occluded": False}}], [0, 0, 0]),
        ([BRUSHED], [1, 0, 0]),
    ],
)
def test_a_brushed_mask_is_no_crowd(tmp_path, changes, crowds):
    change_coco(tmp_path, *changes)
    assert [box["iscrowd"] for box in annotations(tmp_path)] == crowds


def test_only_crowds_cannot_be_trained_on(tmp_path, check):
    change_coco(tmp_path, *[{"iscrowd": 1}] * 3)
    assert "no boxes to train on" in check(1)


@pytest.mark.parametrize("format", ["coco", "yolo"])
@pytest.mark.parametrize("prefix", ["", "C:/old/"])
@pytest.mark.parametrize("other", ["0.jpg", "cam1/0.jpg"])
def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path, check, format, prefix, other):
    labels = {f"{prefix}{name}": TRAIN["a.jpg"] for name in ("cam2/0.jpg", "cam1/1.jpg")}
    write_images(tmp_path / "images", ["cam1/1.jpg", other])
    if format == "coco":
        write_coco(tmp_path / "train.json", labels)
    else:
        write_yolo(tmp_path / "labels", dict.fromkeys(["cam1/1.jpg", other], TRAIN["a.jpg"]))
        write(tmp_path / "train.txt", "\n".join(labels))
    report = check(1)
    assert "cam2/0.jpg: missing image" in report and "folder that no split uses" not in report


def test_uploads_from_several_folders_may_be_exported_into_one(tmp_path):
    write_images(tmp_path / "images", TRAIN)
    labels = {f"/data/upload/{i}/{name}": TRAIN[name] for i, name in enumerate(TRAIN)}
    write_coco(tmp_path / "result.json", labels)
    assert contents(load_dataset(tmp_path, hold_out="none")) == {"train": TRAIN}


@pytest.mark.parametrize("format", FORMATS)
def test_names_that_differ_in_case_are_one_class(tmp_path, check, format):
    build(tmp_path, format)
    if format == "yolo":
        edit(tmp_path / "data.yaml", "1: dog", "1: dog\n  2: Dog")
        edit(tmp_path / "labels/train/b.txt", "1 ", "2 ")
    else:
        path = next(path for path in tmp_path.rglob("*") if path.name in NAMING_A_CAT)
        write(path, re.sub(r"\bcat\b", "Cat", path.read_text()))
    assert "Merged the class" in check()
    dataset = load_dataset(tmp_path)
    assert [name.lower() for name in dataset.classes] == ["cat", "dog"]
    assert str(contents(dataset)).lower() == str(contents(load_dataset(build(tmp_path, format))))


def test_only_a_name_of_one_letter_keeps_its_case(tmp_path):
    boxes = [(name, 0, 0, 8, 8) for name in ("A", "a", "T-shirt", "t-shirt")]
    assert len(load_dataset(build(tmp_path, "voc", {"val": {"a.jpg": boxes}})).classes) == 3


def test_each_folder_has_its_own_list_of_classes(tmp_path, check):
    build(tmp_path, "yolo")
    write(tmp_path / "labels/train/classes.txt", "cat\ndog")
    write(tmp_path / "labels/val/classes.txt", "dog\ncat")
    edit(tmp_path / "labels/val/c.txt", "0 0.", "1 0.")
    assert "val/classes.txt and " in check(1)
    (tmp_path / "data.yaml").unlink()
    assert contents(load_dataset(tmp_path)) == SPLITS


@pytest.mark.parametrize("ending", ["0.87", "7", "0.87 1", "0.87 12", "3 0.87"])
def test_a_confidence_and_a_track_id_are_not_corners(tmp_path, check, ending):
    yolo_lines(tmp_path, f"0 0.5 0.5 0.5 0.5 {ending}")
    assert "Ignored the confidence or track id" in check()
    (box,) = annotations(tmp_path, "val")
    assert box["bbox"] == [16, 8, 32, 16] and "segmentation" not in box


@pytest.mark.parametrize("ending", ["", "0.87", "0.87 12"])
def test_polygons_with_and_without_them(tmp_path, ending):
    yolo_lines(tmp_path, f"0 0.25 0.25 0.75 0.25 0.75 1 0.25 1 {ending}")
    assert annotations(tmp_path, "val")[0]["segmentation"] == [[16, 8, 48, 8, 48, 32, 16, 32]]


@pytest.mark.parametrize("seed", range(5))
def test_poses_are_never_taken_for_polygons(tmp_path, check, seed):
    draw = random.Random(seed)
    count = draw.randint(1, 17)

    def lines(visibility):
        point = "{:.4f} {:.4f} " + visibility
        return [
            f"0 0.5 0.5 0.4{line} 0.5 "
            + " ".join(point.format(*(draw.uniform(0.3, 0.7) for _ in "xy")) for _ in range(count))
            for line in range(8)
        ]

    boxes = annotations(yolo_lines(tmp_path, *lines("2")), "val")
    assert [len(box["keypoints"]) for box in boxes] == [3 * count] * 8
    yolo_lines(tmp_path, *lines(""))
    assert "kpt_shape" in check(1)


def test_keypoint_names_and_flips(tmp_path):
    yaml = "kpt_shape: [3, 3]\nflip_idx: [2, 1, 0]\nkpt_names:\n  0: [port, bow, starboard]"
    line = "0 0.5 0.5 0.5 0.5 0.25 0.5 0.9 0.5 0.5 0.1 0.75 0.5 1 0.87"
    dataset = load_dataset(yolo_lines(tmp_path, line, yaml=yaml))
    assert dataset.keypoint_names == ["port", "bow", "starboard"]
    assert dataset.keypoint_flips == [("port", "starboard"), ("bow", "bow")]
    assert annotations(tmp_path, "val")[0]["keypoints"][2::3] == [2, 0, 1]


def test_labels_in_another_folder_are_read_or_refused(tmp_path, check):
    labels = build(tmp_path, "yolo") / "labels"
    (labels / "val").rename(labels / "valid")
    assert contents(load_dataset(tmp_path)) == SPLITS
    (labels / "valid").rename(labels / "checked")
    report = check(1)
    assert "checked/c.txt: label file that no image uses: " in report
    assert f"move it to {labels}/val/c.txt" in report


@pytest.mark.parametrize("results", ["runs/detect/predict", "output/predict/dataset"])
def test_a_tools_results_are_not_data(tmp_path, check, results):
    for folder, labels in ((tmp_path, TRAIN), (tmp_path / results, VAL)):
        write_images(folder, labels)
        write_yolo(folder / "labels", labels)
    write_coco(tmp_path / results / "predictions.json", VAL)
    write(tmp_path / "classes.txt", "cat\ndog")
    assert "folder of a tool's results" in check()
    assert contents(load_dataset(tmp_path, hold_out="none")) == {"train": TRAIN}


@pytest.mark.parametrize("format", FORMATS)
def test_what_is_passed_over_is_counted_and_named(tmp_path, check, format):
    image = next(build(tmp_path, format).rglob("a.jpg"))
    shutil.copy(image, image.with_name("phone.HEIC"))
    write_images(tmp_path / "later", ["x.jpg", "y.jpg"])
    report = check()
    assert "1 x file of a type that is not read" in report and "phone.HEIC: file" in report
    assert "later: folder that no split uses (passed over): 2 files" in report


def read_shapes(root, *shapes):
    write_images(root / "val", ["val1.jpg"])  # a name that a COCO file might have
    write_shapes_file(root / "val/val1.json", "..\\old\\val1.jpg", shapes)
    return annotations(root, "val")


def test_labelme_shapes(tmp_path, check):
    boxes = read_shapes(
        tmp_path,
        labelme_shape("cat", "rectangle", [20, 10], [4, 2]),
        labelme_shape("cat", None, [0, 0], [8, 0], [0, 8]),
        labelme_shape("cat", "circle", [30, 16], [33, 20]),
        labelme_shape("dog", "polygon", [0, 0], [4, 0], [0, 4], group=0),
        labelme_shape("Dog", "polygon", [10, 10], [14, 10], [10, 14], group=0),
        labelme_shape("nose", "point", [3, 2], group=0),
        labelme_shape("cat", "line", [0, 0], [9, 9]),
        labelme_shape("__ignore__", "rectangle", [0, 0], [9, 9]),
    )
    expected = [[4, 2, 16, 8], [0, 0, 8, 8], [25, 11, 10, 10], [0, 0, 14, 14]]
    assert [box["bbox"] for box in boxes] == expected
    assert boxes[2]["area"] == pytest.approx(78.5, abs=1)
    assert len(boxes[3]["segmentation"]) == 2 and boxes[3]["keypoints"] == [3, 2, 2]
    report = check()
    assert "classes (2)" in report and "1 x point or line" in report


def test_a_labelme_mask(tmp_path):
    file = io.BytesIO()
    Image.frombytes("L", (3, 2), bytes([1, 1, 1, 0, 1, 0])).save(file, "PNG")
    mask = base64.b64encode(file.getvalue()).decode()
    (box,) = read_shapes(tmp_path, labelme_shape("cat", "mask", [10, 5], [12, 6], mask=mask))
    assert box["bbox"] == coco_mask.toBbox(box["segmentation"]).tolist() == [10, 5, 3, 2]
    assert box["area"] == 4


def test_the_track_id_1_is_no_point_of_a_polygon(tmp_path):
    yolo_lines(tmp_path, "0 0.25 0.25 0.75 0.25 0.75 0.5 0.25 0.5 0.87 1")
    assert annotations(tmp_path, "val")[0]["segmentation"] == [[16, 8, 48, 8, 48, 16, 16, 16]]


def as_corners(x, y, width, height, evidence):
    right, bottom = x + width, y + height
    shown = {"area": width * height, "segmentation": [[x, y, right, y, x, bottom]]}
    return {"bbox": [x, y, right, bottom], evidence: shown[evidence]}


@pytest.mark.parametrize("evidence", ["area", "segmentation"])
def test_coco_corners_are_known_by_the_files_own_evidence(tmp_path, check, evidence):
    corners = [as_corners(*box, evidence) for boxes in TRAIN.values() for _, *box in boxes]
    change_coco(tmp_path, *corners)
    assert "as two corners" in check()
    assert contents(load_dataset(tmp_path)) == SPLITS
    change_coco(tmp_path, corners[0] | {"bbox": [8, 4, 16, 8]}, *corners[1:])
    assert "1 of its 3" in check(1)


@pytest.mark.parametrize("format", ["coco", "yolo"])
@pytest.mark.parametrize("seed", range(3))
def test_bare_corners_are_refused(tmp_path, check, format, seed):
    draw = random.Random(seed)
    boxes = [("cat", draw.randrange(56), draw.randrange(28), 8, 4) for _ in range(40)]
    build(tmp_path, format, {"val": {"c.jpg": boxes}})
    check()
    shift = 0.5 if format == "yolo" else 0  # its builder adds half the size
    wrong = [(n, x - shift * (x + w), y - shift * (y + h), x + w, y + h) for n, x, y, w, h in boxes]
    build(tmp_path, format, {"val": {"c.jpg": wrong}})
    assert "boxes far outside their images" in check(1)


@pytest.mark.parametrize("line", ["0 0.93 .5 .5 .3 .3", "0 .6 .6 .95 .95", "0 .1 .1 .9 .1 .5 1"])
def test_yolo_lines_of_another_form_are_refused(tmp_path, check, line):
    yolo_lines(tmp_path, line, f"1{line[1:]}")
    assert "2 of the split's 2 are; a line must be a class and then x_center" in check(1)


def test_lines_that_end_differently(tmp_path, check):
    yolo_lines(tmp_path, "0 .5 .5 .5 .5 .9 3", "0 .2 .2 .1 .1 .8")
    assert "line 1 has 7 values and line 2 has 6" in check(1)


def test_voc_corners_in_any_order(tmp_path, check):
    swapped = [("cat", 24, 12, -16, -8), ("dog", 32, 24, 24, -16)]
    build(tmp_path, "voc", {"val": {"a.jpg": swapped}})
    assert "2 x box with swapped corners" in check()
    assert contents(load_dataset(tmp_path))["val"]["a.jpg"] == TRAIN["a.jpg"]
    build(tmp_path, "voc", {"val": TRAIN | {"a.jpg": swapped}})
    assert "may hold a size" in check(1)


def test_what_joins_words_does_not_part_classes(tmp_path):
    apart = ["A+", "A-", "1-2", "12", "-1", "1", "level -1", "level 1", "hard hat"]
    boxes = [(name, 0, 0, 8, 8) for name in [*apart, "hard hat", "Hard-Hat", "hard_hat"]]
    assert load_dataset(build(tmp_path, "voc", {"val": {"a.jpg": boxes}})).classes == sorted(apart)


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_two_ids_of_one_name(tmp_path, check, format):
    build(tmp_path, format, {"train": TRAIN})
    edit(tmp_path / ("data.yaml" if format == "yolo" else "annotations/train.json"), "dog", "cat")
    assert "Merged the 2 ids" in check()


@pytest.mark.parametrize(
    "format, folder, writer",
    [
        ("yolo", "labels/val", write_voc),
        ("yolo", "images/val", write_labelme),
        ("voc", "JPEGImages", write_labelme),
    ],
)
def test_labels_in_a_second_format(tmp_path, check, format, folder, writer):
    build(tmp_path, format)
    next(path for path in tmp_path.rglob("c.*") if path.suffix != ".jpg").unlink()
    writer(tmp_path / folder, {"c.jpg": VAL["c.jpg"], "d.jpg": TRAIN["b.jpg"]})
    (file,) = (path for path in (tmp_path / folder).glob("c.*") if path.suffix != ".jpg")
    report = check()
    assert f"{file}: labels in a second format" in report and "background" not in report
    assert contents(load_dataset(tmp_path, format)) == SPLITS
    edit(file, "cat", "owl")
    assert "it gives c.jpg owl" in check(1)
    write(file, file.read_text()[:-9])
    assert f"{file}: bad labels" in check(1)


def test_a_labelled_image_of_a_type_that_is_not_read(tmp_path, check):
    image = build(tmp_path, "yolo") / "images/train/a.jpg"
    assert f"{image.rename(image.with_suffix('.heic'))} is of a type that is not read" in check(1)
