"""A frozen detector's raw outputs, kept so that post-processors can be fitted and compared."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Boxes, BoxMode, Instances
from torch import Tensor

from ..data import read_image
from ..inference.detector import ahead
from ..inference.torch_backend import TorchBackend
from ..layers.predictions import Detections, Predictions
from ..modeling.roi_heads import predict_boxes, to_instances
from ..outputs.console import progress

MAX_BYTES = 3 * 2**30  # of one cache; further images are left out
ZOOMS = (0.7, 0.85, 1.0, 1.15)


class CachedPredictions(NamedTuple):
    record: dict[str, Any]
    predictions: Predictions
    target: Instances  # the labels, in the model's input coordinates


def cache_predictions(
    backend: TorchBackend,
    records: list[dict[str, Any]],
    floor: float,
    rng: np.random.Generator | None = None,
) -> list[CachedPredictions]:
    """Run the detector, keeping the proposals with a score above `floor`.

    With `rng`, each image is zoomed and mirrored at random: a detector is too confident on its own
    training images, and less so of views that it has not seen.
    """
    cache, size = [], 0
    images = ahead(lambda record: read_image(record["file_name"]), records, depth=4)
    for record, image in zip(progress(records, desc="Detecting", unit="image"), images):
        zoom, mirror = (rng.choice(ZOOMS), rng.random() < 0.5) if rng else (1.0, False)
        inputs = backend.prepare(image[:, ::-1] if mirror else image, zoom)
        target = _target(record, inputs["image"].shape[1:], mirror)
        with backend.context():
            predictions = predict_boxes(backend.model, inputs)
        predictions = predictions.take(predictions.scores.amax(dim=1) > floor)
        cache.append(CachedPredictions(record, predictions, target.to(backend.device)))
        size += sum(field.nbytes for field in predictions)
        if size > MAX_BYTES:
            break
    return cache


@torch.no_grad()
def detections_in(
    cache: Iterable[CachedPredictions], postprocess: Callable[[Predictions], Detections]
) -> Iterator[tuple[dict[str, Any], Instances]]:
    """Each image's record, with the detections in its original coordinates."""
    for record, predictions, target in cache:
        found = to_instances(postprocess(predictions), target.image_size)
        yield record, detector_postprocess(found, record["height"], record["width"])


def _target(record: dict[str, Any], size: tuple[int, int], mirror: bool) -> Instances:
    objects = [box for box in record["annotations"] if not box.get("iscrowd")]
    corners = [
        BoxMode.convert(b["bbox"], BoxMode(b["bbox_mode"]), BoxMode.XYXY_ABS) for b in objects
    ]
    boxes: Tensor = torch.tensor(corners, dtype=torch.float32).reshape(-1, 4)
    boxes *= torch.tensor([size[1] / record["width"], size[0] / record["height"]] * 2)
    if mirror:
        boxes[:, [0, 2]] = size[1] - boxes[:, [2, 0]]
    classes = torch.tensor([box["category_id"] for box in objects], dtype=torch.long)
    return Instances(tuple(size), gt_boxes=Boxes(boxes), gt_classes=classes)
