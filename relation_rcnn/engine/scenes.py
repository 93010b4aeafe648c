"""A frozen detector's raw outputs, kept so that post-processors can be fitted and compared."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Boxes, BoxMode, Instances
from torch import Tensor

from ..data import read_image
from ..layers.predictions import Detections, Predictions
from ..modeling.roi_heads import predict_boxes, to_instances
from .console import progress
from .detector import ahead
from .runner import TorchRunner

MAX_BYTES = 3 * 2**30  # of one list of scenes; further images are left out
ZOOMS = (0.7, 0.85, 1.0, 1.15)


class Scene(NamedTuple):
    record: dict[str, Any]
    predictions: Predictions
    target: Instances  # the labels, in the model's input coordinates


def collect_scenes(
    runner: TorchRunner,
    records: list[dict[str, Any]],
    floor: float,
    rng: np.random.Generator | None = None,
) -> list[Scene]:
    """Run the detector, keeping the proposals with a score above `floor`.

    With `rng`, each image is zoomed and mirrored at random: a detector is too sure of its own
    training images, and less so of views that it has not seen.
    """
    scenes, size = [], 0
    images = ahead(lambda record: read_image(record["file_name"]), records, depth=4)
    for record, image in zip(progress(records, desc="Detecting", unit="image"), images):
        zoom, mirror = (rng.choice(ZOOMS), rng.random() < 0.5) if rng else (1.0, False)
        inputs = runner.prepare(image[:, ::-1] if mirror else image, zoom)
        target = _target(record, inputs["image"].shape[1:], mirror)
        with runner.context():
            predictions = predict_boxes(runner.model, inputs)
        predictions = predictions.take(predictions.scores.amax(dim=1) > floor)
        scenes.append(Scene(record, predictions, target.to(runner.device)))
        size += sum(field.nbytes for field in predictions)
        if size > MAX_BYTES:
            break
    return scenes


@torch.no_grad()
def detections_in(
    scenes: Iterable[Scene], postprocess: Callable[[Predictions], Detections]
) -> Iterator[tuple[dict[str, Any], Instances]]:
    """Each scene's record, with the detections in its original coordinates."""
    for record, predictions, target in scenes:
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
