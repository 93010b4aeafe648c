"""The benchmark's form of a dataset: train, a tuning part cut from it, and all else as test."""

import json
import random
from pathlib import Path
from typing import Any

from relation_rcnn.data import load_dataset

TUNING_SHARE = 0.15


def cut(source: Path, target: Path) -> Path:
    """Write `source` to `target` as COCO JSON, where "val" is the tuning part."""
    if not (target / "annotations" / "test.json").exists():
        dataset = load_dataset(source)
        train = sorted(dataset.splits["train"], key=lambda record: record["file_name"])
        random.Random(0).shuffle(train)
        count = round(TUNING_SHARE * len(train))
        test = [r for name, records in dataset.splits.items() if name != "train" for r in records]
        for name, records in (("train", train[count:]), ("val", train[:count]), ("test", test)):
            write_split(target, name, records, dataset.classes)
    return target


def write_split(root: Path, name: str, records: list[dict[str, Any]], classes: list[str]) -> None:
    """Write `root`/annotations/`name`.json, and link the records' images into `root`/`name`."""
    (root / name).mkdir(parents=True, exist_ok=True)
    (root / "annotations").mkdir(exist_ok=True)
    images: list[dict[str, Any]] = []
    boxes: list[dict[str, Any]] = []
    for index, record in enumerate(records, 1):
        image = Path(record["file_name"])
        if not (root / name / image.name).exists():
            (root / name / image.name).symlink_to(image.resolve())
        size = {key: record[key] for key in ("width", "height")}
        images.append({"id": index, "file_name": image.name, **size})
        for box in record["annotations"]:
            fields = {key: box[key] for key in ("bbox", "category_id", "iscrowd")}
            boxes.append({"id": len(boxes) + 1, "image_id": index, **fields})
    categories = [{"id": index, "name": name} for index, name in enumerate(classes)]
    content = {"images": images, "annotations": boxes, "categories": categories}
    (root / "annotations" / f"{name}.json").write_text(json.dumps(content))
