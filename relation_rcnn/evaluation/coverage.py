"""What an AP covers, and its detections and ground truth in the ids of the user's own labels."""

import json
import logging
from typing import Any

from detectron2.utils.file_io import PathManager

from ..data.dataset import Record
from ..data.named_splits import INFERRED, Photos, Split, photos_of

logger = logging.getLogger(__name__)


def coverage(
    whole: Split, scored: Split, model_classes: list[str], trained: Photos, limit: int
) -> dict[str, Any]:
    """What is scored and what is not. Whatever makes the AP mean less is also logged.

    Args:
        whole: the split as the data has it.
        scored: the same, with only the classes that the model knows.
        model_classes: as the data spells them.
        trained: the photos that the model was trained on.
        limit: the most detections of one class that count in an image.
    """
    labelled = {box["category_id"] for box in scored.objects if not box.get("iscrowd")}
    classes = [name for index, name in enumerate(scored.classes) if index in labelled]
    unknown = [name for name in whole.classes if name not in scored.classes]
    seen = sum(bool(photos_of([record]) & trained) for record in whole.records) if trained else 0
    if unknown:
        logger.info("Not scored, since the model lacks these classes: %s", ", ".join(unknown))
    if not classes:
        logger.info("%s has no objects of the model's classes, so it has no AP.", whole.label)
    if INFERRED in trained:
        logger.info("Format 1 did not record its photos, so which were trained on is inferred.")
    if seen:
        message = "The model is trained on %d of the %d images in %s, which inflates its AP there."
        logger.info(message, seen, len(whole.records), whole.label)
    result = {
        "images_scored": len(whole.records),
        "images_scored_but_trained_on": seen if trained and INFERRED not in trained else None,
        "images_left_out": whole.left_out,
        "classes_scored": classes,
        "classes_without_objects": [name for name in scored.classes if name not in classes],
        "classes_not_in_model": unknown,
        "classes_not_in_data": [name for name in model_classes if name not in whole.classes],
        "objects_not_scored": len(whole.objects) - len(scored.objects),
        "max_detections": limit,
    }
    if ids := whole.records[0].get("category_ids"):
        result["category_ids"] = [ids[name] for name in classes if name in ids]
    return result


def _own_ids(split: Split, classes: list[str]) -> tuple[dict[Any, Any], dict[str, Any], bool]:
    """The ids to write for each image and each class, and whether they are one JSON file's."""
    images = {r["image_id"]: r.get("source_id", r["image_id"]) for r in split.records}
    ids = split.records[0].get("category_ids")
    agree = all(record.get("category_ids") == ids for record in split.records)
    if ids and agree and len(set(images.values())) == len(images):
        return images, ids, True
    return {key: key for key in images}, {name: i for i, name in enumerate(classes)}, False


def ground_truth(split: Split, classes: list[str], json_file: str) -> dict[str, Any]:
    """The COCO file that the evaluator scores `split` against, with the ids of `in_own_ids`."""
    with PathManager.open(json_file, "rb") as file:
        truth = json.load(file)
    if split.catalog_name:  # Detectron2 scores a registered dataset in its own ids
        return truth
    images, ids, _ = _own_ids(split, classes)
    for image in truth["images"]:
        image["id"] = images[image["id"]]
    for box in truth["annotations"]:
        box["image_id"] = images[box["image_id"]]
        box["category_id"] = ids[split.classes[box["category_id"]]]
    truth["categories"] = [{"id": ids[name], "name": name} for name in split.classes if name in ids]
    return truth


def in_own_ids(
    split: Split, classes: list[str], detections: dict[Any, list[dict[str, Any]]]
) -> list[dict[str, Any]]:
    """COCO's list of results, with the ids of the JSON file that labels the split.

    Labels in another format, or in files whose ids clash, have none. Their results name each
    image's file, and give each class its index in `classes`, which are all of the data's.
    pycocotools cannot load an empty list, so no detections are given as one empty box of score 0.
    """
    images, ids, own = _own_ids(split, classes)

    def results(record: Record, found: list[dict[str, Any]]) -> list[dict[str, Any]]:
        image = {"image_id": images[record["image_id"]]}
        if not own:
            image["file_name"] = record["file_name"]
        return [
            {key: value for key, value in detection.items() if key != "class"}
            | image
            | {"category_id": ids[name]}
            for detection in found
            if (name := split.classes[detection["class"]]) in ids
        ]

    every = [d for r in split.records for d in results(r, detections.get(r["image_id"], []))]
    return every or results(split.records[0], [{"class": 0, "bbox": [0, 0, 0, 0], "score": 0.0}])
