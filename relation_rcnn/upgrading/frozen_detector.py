"""Running a frozen detector on views of labelled images, and caching what it predicts."""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Boxes, Instances
from torch import Tensor

from ..evaluation.evaluator import limit_of
from ..inference.detector import Detector
from ..inference.overflow import watch_output
from ..inference.read_ahead import ahead
from ..inference.tiles.windows import corners, random_window, read_window, window_of
from ..inference.torch_backend import TorchBackend
from ..layers.predictions import Detections, Predictions
from ..modeling import BoxRefiner, PostProcessor
from ..modeling.crowds import room_for
from ..modeling.refiner import ImageFeatures
from ..modeling.roi_heads import run_box_head, to_instances
from ..modeling.tta import mirrored_classes
from ..outputs.console import progress
from ..speed.fusion import fuse_refiner

MAX_BYTES = 2**30  # of one cache; further images are left out
ZOOMS = (0.7, 0.85, 1.0, 1.15)
THRESHOLD = 0.001  # rows that score less are not cached, and every method is compared at this


class View(NamedTuple):
    record: dict[str, Any]
    zoom: float = 1.0
    mirrored: bool = False


class CachedPredictions(NamedTuple):
    record: dict[str, Any]
    predictions: Predictions
    target: Instances  # the labels, in the model's input coordinates
    objectness: Tensor | None = None  # the logits of all proposals, also of rows that were left out


def random_views(records: Sequence[dict[str, Any]], count: int, cfg: CfgNode) -> list[View]:
    """Zoomed views, mirrored where the config allows it, of each record about equally often."""
    rounds = range(math.ceil(count / len(records)))
    order = np.concatenate([np.random.permutation(len(records)) for _ in rounds])[:count]
    mirror = cfg.INPUT.RANDOM_FLIP == "horizontal"
    return [
        View(
            random_window(records[index], cfg.INPUT),
            float(np.random.choice(ZOOMS)),
            mirror and np.random.rand() < 0.5,
        )
        for index in order
    ]


class FrozenDetector:
    """A copy of a model with relation ROI heads, whose refiner and post-processor can be swapped.

    Attributes:
        detector: the copy, as a `Detector`.
    """

    def __init__(self, cfg: CfgNode, model: GeneralizedRCNN, class_names: list[str]) -> None:
        self.cfg = cfg
        self.detector = Detector.from_model(
            cfg, copy.deepcopy(model), class_names, tile=cfg.INPUT.TILE.ENABLED
        )
        assert isinstance(self.detector.backend, TorchBackend)
        self.backend = self.detector.backend

    def use_refiner(self, refiner: BoxRefiner | None) -> None:
        if refiner is None:
            for model in self.backend.models:
                model.roi_heads.refiner = None
            return
        for model in self.backend.models:
            model.roi_heads.refiner = copy.deepcopy(refiner)
            watch_output(model.roi_heads.refiner.eval())
        fuse_refiner(self.backend.model.roi_heads.refiner, self.backend.precision)

    def use_filter(self, threshold: float) -> bool:
        """Set the proposal filter's threshold, and say whether that changed it."""
        changed = bool(self.backend.model.roi_heads.proposal_filter.threshold != threshold)
        for model in self.backend.models:
            model.roi_heads.proposal_filter.threshold.fill_(threshold)
        return changed

    def use_postprocessor(self, postprocessor: PostProcessor) -> None:
        self.backend.model.roi_heads.postprocessor = postprocessor.eval()

    def outputs(
        self, views: Sequence[View], title: str, *, refine: bool = True
    ) -> Iterator[tuple[CachedPredictions, ImageFeatures]]:
        """Each view's predictions, and what a refiner sees of it, on the model's device."""
        images = ahead(lambda view: read_window(view.record), views, depth=4)
        bar = progress(views, desc=title, unit="image", leave=False)
        for view, image in zip(bar, images):
            inputs = self.backend.prepare(image[:, ::-1] if view.mirrored else image, view.zoom)
            with room_for(self.backend.model, limit_of(view.record, self.cfg)):
                predictions, seen = self.backend.call(partial(_run, inputs, refine))
            target = self._target(view, inputs["image"].shape[1:]).to(self.backend.device)
            yield CachedPredictions(view.record, predictions, target), seen

    def cache(
        self, views: Sequence[View], title: str, *, refine: bool = True
    ) -> list[CachedPredictions]:
        """The predictions for as many of the views as fit in MAX_BYTES, on the CPU."""
        cache, size = [], 0
        for image, _ in self.outputs(views, title, refine=refine):
            rows, target = image.predictions, image.target.to("cpu")
            predictions = rows.take(rows.scores.amax(dim=1) > THRESHOLD).to("cpu")
            logits = None if rows.objectness is None else rows.objectness.cpu()
            cache.append(CachedPredictions(image.record, predictions, target, logits))
            size += sum(field.nbytes for field in predictions if field is not None)
            if size > MAX_BYTES:
                break
        return cache

    def _target(self, view: View, size: tuple[int, int]) -> Instances:
        record = view.record
        objects = [box for box in record["annotations"] if not box.get("iscrowd")]
        window = window_of(record)
        boxes: Tensor = torch.tensor(corners({"annotations": objects}) - window[:2] * 2).float()
        boxes *= torch.tensor([size[1] / window.width, size[0] / window.height] * 2)
        classes = torch.tensor([box["category_id"] for box in objects], dtype=torch.long)
        if view.mirrored:
            boxes[:, [0, 2]] = size[1] - boxes[:, [2, 0]]
            classes = mirrored_classes(self.cfg)[classes]
        return Instances(tuple(size), gt_boxes=Boxes(boxes), gt_classes=classes)


@torch.no_grad()
def postprocessed(
    image: CachedPredictions, postprocessor: PostProcessor, cfg: CfgNode
) -> Detections:
    """One image's detections, under the limits that its labels call for."""
    with room_for(postprocessor.eval(), limit_of(image.record, cfg)):
        return postprocessor(image.predictions.to(cfg.MODEL.DEVICE))


def detections_in(
    cache: Iterable[CachedPredictions], postprocessor: PostProcessor, cfg: CfgNode
) -> Iterator[tuple[dict[str, Any], Instances]]:
    """Each image's record, with the detections in its original coordinates."""
    for image in cache:
        record = image.record
        instances = to_instances(postprocessed(image, postprocessor, cfg), image.target.image_size)
        yield record, detector_postprocess(instances, record["height"], record["width"])


def _run(
    inputs: dict[str, Any], refine: bool, model: GeneralizedRCNN
) -> tuple[Predictions, ImageFeatures]:
    images, features, predictions = run_box_head(model, inputs)
    if refine:
        (predictions,) = model.roi_heads.refine(images, features, [predictions])
    return predictions, model.roi_heads.image_features(images, features)
