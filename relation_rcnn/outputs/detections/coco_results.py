"""Detections in COCO's format for results."""

from typing import Any

import numpy as np

from .arrays import Crop, DetectionArrays


def coco_results(found: DetectionArrays, image_id: Any) -> list[dict[str, Any]]:
    """The records that Detectron2 writes. A mask's time goes by its own size, not the image's."""
    xywh = np.hstack([found.boxes[:, :2], found.boxes[:, 2:] - found.boxes[:, :2]])
    records = [
        {"image_id": image_id, "category_id": index, "bbox": box, "score": score}
        for index, box, score in zip(found.classes.tolist(), xywh.tolist(), found.scores.tolist())
    ]
    for record, crop in zip(records, found.mask_crops()):
        record["segmentation"] = _run_lengths(crop, *found.image_size)
    if found.keypoints is not None:  # COCO gives a pixel's index, and Detectron2 its centre
        for record, points in zip(records, found.keypoints - np.array([0.5, 0.5, 0], np.float32)):
            record["keypoints"] = points.ravel().tolist()
    return records


def _run_lengths(crop: Crop, height: int, width: int) -> dict[str, Any]:
    import pycocotools.mask  # only masks need it

    (rows, columns), mask = crop
    x, y = np.diff(mask.T, prepend=False, append=False).nonzero()
    changes, counts = np.unique((x + columns.start) * height + y + rows.start, return_counts=True)
    changes = changes[(counts == 1) & (changes < height * width)]  # a run may go on in a new column
    runs = np.diff(changes, prepend=0, append=height * width).tolist()
    code = pycocotools.mask.frPyObjects({"size": [height, width], "counts": runs}, height, width)
    return code | {"counts": code["counts"].decode()}
