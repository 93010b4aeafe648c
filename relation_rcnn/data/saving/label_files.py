"""The files of each format. Every image goes into the split `train`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import yaml

from ...outputs.writing import naming
from .. import masks
from ..dataset import Box
from ..formats import SAVED_FORMATS
from ..formats.yolo_config import NAME_LISTS
from ..keypoints import PERSON_KEYPOINTS
from .outlines import joined


class LabelWriter:
    """Writes the labels of one dataset in `root`.

    Attributes:
        IMAGES: the folder for the images.
        HOLDS: the fields of a `Box` that the format has, beside its class and its rectangle.
        RESERVED: the names that no image may have, as its labels would pass for another file.
    """

    IMAGES: str
    HOLDS: tuple[str, ...] = ()
    RESERVED: tuple[str, ...] = ()

    def __init__(self, root: Path, classes: list[str]) -> None:
        self.root, self.classes = root, classes
        self.ids = {name: index for index, name in enumerate(classes)}

    def add(self, image: Path, width: int, height: int, boxes: list[Box]) -> None:
        """Label an image in IMAGES with boxes in its pixels."""
        raise NotImplementedError

    def finish(self) -> None:
        """Write the files that describe the whole dataset."""
        raise NotImplementedError

    def _write(self, name: str, lines: Iterable[str]) -> None:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with naming(path), path.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(f"{line}\n" for line in lines)


class CocoWriter(LabelWriter):
    """CVAT's "COCO 1.0". Masks are polygons, since Label Studio reads no run-length codes."""

    IMAGES, HOLDS = "images/train", ("segmentation", "keypoints")

    def __init__(self, root: Path, classes: list[str]) -> None:
        super().__init__(root, classes)
        self._images: list[dict[str, Any]] = []
        self._annotations: list[dict[str, Any]] = []

    def add(self, image: Path, width: int, height: int, boxes: list[Box]) -> None:
        image_id = len(self._images) + 1
        for box in boxes:
            area = masks.area(box.segmentation) if box.segmentation else box.xywh[2] * box.xywh[3]
            annotation = {
                "id": len(self._annotations) + 1,
                "image_id": image_id,
                "category_id": self.ids[box.name] + 1,
                "bbox": box.xywh,
                "area": round(area, 2),
                "iscrowd": 0,
                "segmentation": box.segmentation or [],  # CVAT needs the key
            }
            if box.keypoints:
                seen = sum(visibility > 0 for visibility in box.keypoints[2::3])
                annotation |= {"keypoints": box.keypoints, "num_keypoints": seen}
            self._annotations.append(annotation)
        size = {"width": width, "height": height}
        self._images.append({"id": image_id, "file_name": image.name, **size})

    def finish(self) -> None:
        count = max((len(each.get("keypoints", ())) // 3 for each in self._annotations), default=0)
        names = PERSON_KEYPOINTS if count == len(PERSON_KEYPOINTS) else map(str, range(count))
        keypoints = {"keypoints": list(names), "skeleton": []} if count else {}
        document = {
            "info": {"description": "Model-labelled by Relation R-CNN"},
            "licenses": [],
            "categories": [
                {"id": index, "name": name, "supercategory": "", **keypoints}
                for index, name in enumerate(self.classes, 1)
            ],
            "images": self._images,
            "annotations": self._annotations,
        }
        self._write("annotations/instances_train.json", [json.dumps(document)])


class YoloWriter(LabelWriter):
    """CVAT's "Ultralytics YOLO". Its folder `train` is what Label Studio's converter takes."""

    IMAGES, HOLDS = "train/images", ("segmentation",)
    RESERVED = tuple(name.removesuffix(".txt") for name in NAME_LISTS if name.endswith(".txt"))

    def add(self, image: Path, width: int, height: int, boxes: list[Box]) -> None:
        lines = []
        for box in boxes:
            x, y, wide, high = box.xywh
            values = [x + wide / 2, y + high / 2, wide, high]
            if isinstance(box.segmentation, list):
                values = joined(box.segmentation)
            shares = (f"{value / (width, height)[i % 2]:.6f}" for i, value in enumerate(values))
            lines.append(" ".join([str(self.ids[box.name]), *shares]))
        self._write(f"train/labels/{image.stem}.txt", lines)

    def finish(self) -> None:
        config = {"train": self.IMAGES, "names": dict(enumerate(self.classes))}
        text = yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
        self._write("data.yaml", text.splitlines())
        self._write("train/classes.txt", self.classes)  # where Label Studio looks
        self._write("train/labels/classes.txt", self.classes)  # where LabelImg does


class VocWriter(LabelWriter):
    """CVAT's "PASCAL VOC 1.1", whose XML files LabelImg opens."""

    IMAGES = "JPEGImages"

    def __init__(self, root: Path, classes: list[str]) -> None:
        super().__init__(root, classes)
        self._stems: list[str] = []

    def add(self, image: Path, width: int, height: int, boxes: list[Box]) -> None:
        document = ElementTree.Element("annotation")
        size = {"width": width, "height": height, "depth": 3}
        _fill(document, {"folder": self.IMAGES, "filename": image.name, "size": size})
        for box in boxes:
            x, y, wide, high = box.xywh
            corners = (round(value, 2) for value in (x, y, x + wide, y + high))
            edges = dict(zip(("xmin", "ymin", "xmax", "ymax"), corners))
            fields = {"name": box.name, "pose": "Unspecified", "truncated": 0, "difficult": 0}
            _fill(document, {"object": fields | {"bndbox": edges}})
        ElementTree.indent(document)
        self._write(f"Annotations/{image.stem}.xml", [ElementTree.tostring(document, "unicode")])
        self._stems.append(image.stem)

    def finish(self) -> None:
        self._write("ImageSets/Main/train.txt", self._stems)
        # This file cannot hold such names. Without it, CVAT takes the labels of its task.
        if not any(":" in name or name.startswith("#") for name in self.classes):
            self._write("labelmap.txt", (f"{name}:::" for name in self.classes))


def _fill(parent: ElementTree.Element, fields: dict[str, Any]) -> None:
    for tag, value in fields.items():
        child = ElementTree.SubElement(parent, tag)
        if isinstance(value, dict):
            _fill(child, value)
        else:
            child.text = str(value)


WRITERS: dict[str, type[LabelWriter]] = dict(
    zip(SAVED_FORMATS, (CocoWriter, YoloWriter, VocWriter), strict=True)
)
