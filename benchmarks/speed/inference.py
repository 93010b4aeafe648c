"""Whole detectors, through `Detector` and through `predict`."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data.detection_utils import read_image as stock_read_image
from detectron2.engine import DefaultPredictor
from detectron2.utils.visualizer import Visualizer

from relation_rcnn import Detector
from relation_rcnn.data import read_image
from relation_rcnn.inference.predict_run import predict_with
from relation_rcnn.inference.sources import find_sources
from relation_rcnn.speed import autocast, choose_precision

from ..subjects import STOCK, config
from ..timing import DEVICE
from .comparison import Comparison, raced
from .models import Model

Predictor = Callable[[np.ndarray], object]
FLOAT32 = ["MODEL.PRECISION", "float32"]


def on_photos(model: Model, what: str, baseline: Predictor, ours: Predictor) -> Comparison:
    images = [read_image(path) for path in model.photos]
    runs = (lambda: list(map(baseline, images))), (lambda: list(map(ours, images)))
    return raced(f"{model.name}: {what}", *runs, rounds=model.rounds, per=len(images), pause=0.5)


def tuned_stock(cfg: CfgNode) -> Predictor:
    """What a stock user gets from channels-last and autocast alone."""
    predictor = DefaultPredictor(cfg)
    predictor.model.to(memory_format=torch.channels_last)
    return autocast(torch.device(DEVICE), choose_precision(cfg))(predictor)


def detector(model: Model, scratch: Path) -> Iterator[Comparison]:
    cfg = config(None, model.weights, STOCK)
    stock, ours = DefaultPredictor(cfg), Detector(model.weights)
    yield on_photos(model, "`Detector`", stock, ours)
    if DEVICE != "cpu":  # a CPU takes a list's images one at a time
        images = [read_image(path) for path in model.photos]
        runs = (lambda: list(map(stock, images))), (lambda: ours(images))
        yield raced(f"{model.name}: `Detector` on a list", *runs, per=len(images))
    if choose_precision(cfg) != torch.float32:
        exact = Detector(model.weights, opts=FLOAT32)
        yield on_photos(model, "`Detector` in float32", stock, exact)
        yield on_photos(model, "stock in our precision and channels-last", stock, tuned_stock(cfg))
    for part, key in (
        ("proposal filter", "MODEL.ROI_HEADS.FILTER_PROPOSALS"),
        ("refiner", "MODEL.REFINER.ENABLED"),
    ):
        without = Detector(model.weights, opts=[key, False])
        yield on_photos(model, f"`Detector`, against itself with no {part}", without, ours)


def exported(model: Model, scratch: Path) -> Iterator[Comparison]:
    if model.int8:
        stock = DefaultPredictor(config(None, model.weights, STOCK))
        yield on_photos(model, "ONNX in int8", stock, Detector(model.int8))
    if model.onnx:
        exact, what = Detector(model.weights, opts=FLOAT32), "against `Detector` in float32"
        yield on_photos(model, f"ONNX in float32, {what}", exact, Detector(model.onnx))


def folder(model: Model, scratch: Path) -> Iterator[Comparison]:
    stock, ours = DefaultPredictor(config(None, model.weights, STOCK)), Detector(model.weights)
    stock.model.roi_heads.box_predictor.test_score_thresh = 0.5  # as its demo sets it

    def demo_loop() -> None:
        for path in model.photos:
            image = stock_read_image(path, format="BGR")
            found = stock(image)["instances"].to("cpu")
            drawn = Visualizer(image[:, :, ::-1]).draw_instance_predictions(found)
            drawn.save(str(scratch / Path(path).name))

    def predict() -> None:
        predict_with(ours, find_sources(model.photos, scratch / "ours"), scratch / "ours")

    title = f"{model.name}: `predict` on a folder, against the demo loop"
    yield raced(title, demo_loop, predict, rounds=2, per=len(model.photos))
