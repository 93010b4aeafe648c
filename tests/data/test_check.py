import json
import random
import subprocess
import sys

import pytest
from builders import SPLITS, TRAIN, VAL, build, contents, edit, write
from PIL import Image

from relation_rcnn.cli import main
from relation_rcnn.data import FORMATS, inspect_dataset, load_dataset, read_image
from relation_rcnn.errors import InputError

LABEL_FILES = {
    "coco": "annotations/train.json",
    "yolo": "labels/train/a.txt",
    "voc": "Annotations/a.xml",
    "labelme": "train/a.json",
}
ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(
    f"a{level + 1}: &a{level + 1} [{', '.join([f'*a{level}'] * 9)}]\n" for level in range(9)
)


def refusal(root):
    with pytest.raises(InputError) as error:
        load_dataset(root)
    return str(error.value)


def run_check(root, *flags):
    return main(["check", "--data", str(root), "--output", f"{root}/out", *flags])


@pytest.mark.parametrize("format", FORMATS)
def test_bad_images_are_all_named(tmp_path, format):
    build(tmp_path, format)
    missing, corrupt, cut = (next(tmp_path.rglob(f"{name}.jpg")) for name in "abc")
    missing.unlink()
    corrupt.write_text("<html>")
    cut.write_bytes(cut.read_bytes()[:-20])
    message = refusal(tmp_path)
    assert f"a.{'txt' if format == 'yolo' else 'jpg'}: missing image" in message
    assert f"{corrupt}: corrupt image" in message
    assert f"{cut}: corrupt image" in message


@pytest.mark.parametrize("format", ["coco", "voc"])
def test_sizes_are_compared_upright(tmp_path, format):
    path = next(build(tmp_path, format).rglob("a.jpg"))
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (32, 64)).save(path, exif=exif)
    assert contents(load_dataset(tmp_path)) == SPLITS
    Image.new("RGB", (64, 32)).save(path, exif=exif)
    message = refusal(tmp_path)
    assert f"{path}: size mismatch: it is 32 x 64" in message and "EXIF" in message


@pytest.mark.parametrize(
    "format, file, old, new, cause",
    [
        ("yolo", None, "0 0.25 0.25 0.25 0.25", "0 16 8 16 8", "pixel coordinates: line 1"),
        ("yolo", None, "0 0.25", "2 0.25", "unknown class: line 1: class 2"),
        ("yolo", None, "0 0.25", "0 0,25", "should be a number, but is '0,25'"),
        ("yolo", None, "0 0.25", "0 nan", "should be a number"),
        ("yolo", None, "0 0.25", "0 0.9 0.25", "line 1 has 6 values"),
        ("yolo", None, "0 0.25", "0 .1 .1 .1 .1\n" * 50_000 + "0 0.25", "limit of 50,000"),
        ("yolo", "data.yaml", "names:", "nc: 3\nnames:", '"nc" is 3'),
        ("yolo", "data.yaml", "names:", ALIAS_BOMB + "names:", "aliases, above the limit"),
        ("yolo", "data.yaml", "cat", "[" * 2000, "not valid YAML"),
        ("yolo", "data.yaml", "cat", "!!python/object/apply:os.getcwd []", "should be text"),
        ("yolo", "data.yaml", "images/train", "train/images", "train/images does not exist"),
        ("coco", None, '"category_id": 1', '"category_id": 5', "unknown class"),
        ("coco", None, '"images"', "images", "not valid JSON"),
        ("coco", None, '"id": 2,\n   "file', '"id": 1,\n   "file', "two images have the id 1"),
        ("coco", None, '"bbox": [', '"bbox": [1,', "has 5 values"),
        ("coco", None, '"bbox": [', '"bbox_mode": 3, "bbox": [', "XYWH_REL"),
        ("yolo", "data.yaml", "names:", "kpt_shape: [2, 3]\nflip_idx: [1, 1]\nnames:", "flip_idx"),
        ("labelme", None, '"shapes"', "shapes", "not valid JSON"),
        ("labelme", None, "rectangle", "spline", "a cat is a spline"),
        ("voc", None, "<xmin>8</xmin>", "", "<xmin> of a cat should be a number, but is missing"),
        ("voc", None, "</annotation>", "", "not valid XML"),
        ("voc", None, "?>", '?><!DOCTYPE a [<!ENTITY x "y">]>', "entities"),
        ("voc", None, "</size>", "</size>" + "<object/>" * 50_000, "limit of 50,000"),
        ("voc", "ImageSets/Main/val.txt", "c", "gone", "missing image: line 1: gone"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fatal_defect_names_its_file_and_cause(tmp_path, format, file, old, new, cause):
    path = build(tmp_path, format) / (file or LABEL_FILES[format])
    edit(path, old, new)
    _, line, *_ = refusal(tmp_path).splitlines()
    assert str(path) in line and cause in line


def test_fractions_where_pixels_belong(tmp_path):
    build(tmp_path, "coco", {"train": {"a.jpg": [("cat", 0.1, 0.1, 0.5, 0.5)]}})
    assert "normalized coordinates" in refusal(tmp_path)


def test_nothing_to_read(tmp_path):
    assert "does not exist" in refusal(tmp_path / "typo")
    assert "found no COCO JSON or YOLO or Pascal VOC XML or LabelMe JSON labels" in refusal(
        tmp_path
    )
    assert "no boxes" in refusal(build(tmp_path, "coco", {"train": {"a.jpg": []}}))


@pytest.mark.parametrize("format", FORMATS)
def test_harmless_defects_are_counted(tmp_path, format):
    good = ("cat", 8, 8, 8, 8)
    boxes = [good, good, ("dog", 8, 8, 0, 8), ("dog", 66, 0, 8, 8), ("dog", 56, -8, 16, 16)]
    dataset = load_dataset(build(tmp_path, format, {"train": {"a.jpg": boxes}, "val": VAL}))
    assert contents(dataset)["train"] == {"a.jpg": [good, ("dog", 56, 0, 8, 8)]}
    assert dataset.notes[1:] == [
        "1 x repeated box (dropped)",
        "1 x box with no area (dropped)",
        "1 x box outside its image (dropped)",
        "1 x box past the edge of its image (clipped)",
    ]


@pytest.mark.parametrize("format", FORMATS)
def test_damaged_labels_never_crash_the_check(tmp_path, format):
    path = build(tmp_path, format) / LABEL_FILES[format]
    clean, draw = path.read_bytes(), random.Random(0)
    for _ in range(100):
        at = draw.randrange(len(clean))
        noise = draw.choice([b"", b"-", b"9", b"e999", b"\xff", b"null", b'"', b"[]", b"\\u0000"])
        path.write_bytes(clean[:at] + noise + clean[at + draw.randrange(3) :])
        for record in inspect_dataset(tmp_path).splits.get("train", []):
            for x, y, width, height in (box["bbox"] for box in record["annotations"]):
                assert 0 <= x < x + width <= 64.001 and 0 <= y < y + height <= 32.001


def test_the_json_report(tmp_path, capsys):
    crowded = [("cat", 0, 0, 20, 20), ("cat", 2, 0, 20, 20), ("dog", 1, 0, 20, 20)]
    build(tmp_path, "coco", {"train": TRAIN, "valid": {"c.jpg": crowded, "d.jpg": []}})
    assert run_check(tmp_path, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert report["classes"] == ["cat", "dog"]
    assert report["splits"]["valid"] == {
        "images": 2,
        "boxes": 3,
        "background_images": 1,
        "crowd_boxes": 0,
        "mean_boxes_per_image": 1.5,
        "max_boxes_per_image": 3,
        "overlapping_boxes": 2,
        "boxes_per_class": {"cat": 2, "dog": 1},
    }
    assert read_image(tmp_path / "out/labels_valid_1.jpg").shape == (32, 64, 3)


def test_the_command_lists_every_defect_and_fails(tmp_path, capsys):
    build(tmp_path, "yolo")
    for index in range(30):
        write(tmp_path / f"images/train/bad{index}.png", "")
    assert run_check(tmp_path) == 1
    assert capsys.readouterr().out.count(": corrupt image") == 30
    assert "and 10 more" in refusal(tmp_path)


def test_the_check_does_not_import_torch(tmp_path):
    code = (
        "import sys; from relation_rcnn.data import load_dataset, summary;"
        "summary.summarize(load_dataset(sys.argv[1]));"
        "assert not {'torch', 'detectron2'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, build(tmp_path, "coco")], check=True)


def test_two_releases_of_coco_are_not_mixed(tmp_path):
    build(tmp_path, "coco", {"instances_train2017": TRAIN, "instances_val2014": VAL})
    assert "several releases of COCO" in refusal(tmp_path)
