"""Writes small datasets. Labels are {image name: [(class name, x, y, width, height), ...]}."""

import json
import random
from pathlib import Path

from PIL import Image

WIDTH, HEIGHT = 64, 32
CLASSES = ["cat", "dog"]
TRAIN = {"a.jpg": [("cat", 8, 4, 16, 8), ("dog", 32, 8, 24, 16)], "b.jpg": [("dog", 0, 0, 8, 8)]}
VAL = {"c.jpg": [("cat", 4, 2, 40, 20)], "d.jpg": []}
SPLITS = {"train": TRAIN, "val": VAL}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())


def write_images(folder, names):
    """Each file is a different photo: its colours follow from its name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        colours = random.Random(name).randbytes(24)
        Image.frombytes("RGB", (4, 2), colours).resize((WIDTH, HEIGHT)).save(folder / name)


def coco_document(labels, categories=None):
    categories = categories or [{"id": i, "name": name} for i, name in enumerate(CLASSES, 1)]
    ids = {category["name"]: category["id"] for category in categories}
    return {
        "images": [
            {"id": index, "file_name": name, "width": WIDTH, "height": HEIGHT}
            for index, name in enumerate(labels, 1)
        ],
        "annotations": [
            {"image_id": index, "category_id": ids[name], "bbox": box}
            for index, boxes in enumerate(labels.values(), 1)
            for name, *box in boxes
        ],
        "categories": categories,
    }


def write_coco(path, labels, categories=None):
    write(path, json.dumps(coco_document(labels, categories), indent=1))


def write_yolo(folder, labels):
    for image, boxes in labels.items():
        rows = [
            (CLASSES.index(name), (x + w / 2) / WIDTH, (y + h / 2) / HEIGHT, w / WIDTH, h / HEIGHT)
            for name, x, y, w, h in boxes
        ]
        text = "".join(" ".join(map(str, row)) + "\n" for row in rows)
        write((folder / image).with_suffix(".txt"), text)


def write_voc(folder, labels):
    for image, boxes in labels.items():
        objects = "".join(
            f"<object>\n <name>{name}</name>\n <difficult>0</difficult>\n <bndbox><xmin>{x}</xmin>"
            f"<ymin>{y}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox>\n</object>\n"
            for name, x, y, w, h in boxes
        )
        write(
            (folder / image).with_suffix(".xml"),
            f'<?xml version="1.0"?>\n<annotation>\n<filename>{image}</filename>\n<size><width>'
            f"{WIDTH}</width><height>{HEIGHT}</height></size>\n{objects}</annotation>\n",
        )


def labelme_shape(label, kind, *points, group=None, **more):
    return {"label": label, "points": points, "group_id": group, "shape_type": kind, **more}


def write_shapes_file(path, image, shapes):
    size = {"imageHeight": HEIGHT, "imageWidth": WIDTH}
    document = {"version": "5", "shapes": shapes, "imagePath": image, "imageData": None, **size}
    write(path, json.dumps(document, indent=1))


def write_labelme(folder, labels):
    for image, boxes in labels.items():
        shapes = [labelme_shape(n, "rectangle", [x, y], [x + w, y + h]) for n, x, y, w, h in boxes]
        write_shapes_file((folder / image).with_suffix(".json"), image, shapes)


def build(root, format, splits=SPLITS):
    """Write `splits` in the most common layout of a format."""
    for split, labels in splits.items():
        if format == "coco":
            write_images(root / "images", labels)
            write_coco(root / f"annotations/{split}.json", labels)
        elif format == "yolo":
            write_images(root / "images" / split, labels)
            write_yolo(root / "labels" / split, labels)
        elif format == "labelme":
            write_images(root / split, labels)
            write_labelme(root / split, labels)
        else:
            write_images(root / "JPEGImages", labels)
            write_voc(root / "Annotations", labels)
            write(root / f"ImageSets/Main/{split}.txt", "".join(f"{n[:-4]}\n" for n in labels))
    if format == "yolo":
        paths = "".join(f"{split}: images/{split}\n" for split in splits)
        write(root / "data.yaml", f"{paths}names:\n  0: cat\n  1: dog\n")
    return root


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    write(path, text.replace(old, new))


def contents(dataset):
    """A dataset's splits in the form that the writers take."""
    return {
        split: {
            Path(record["file_name"]).name: [
                (dataset.classes[a["category_id"]], *a["bbox"]) for a in record["annotations"]
            ]
            for record in records
        }
        for split, records in dataset.splits.items()
    }
