"""Ours against each baseline, timed in turns: python -m benchmarks.speed [--data DIR] [PART...]"""

import argparse
import itertools
import logging
import math
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data.detection_utils import read_image as stock_read_image
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.utils.events import EventStorage
from detectron2.utils.visualizer import Visualizer

from relation_rcnn import Detector
from relation_rcnn.checkpoints.format import read_checkpoint
from relation_rcnn.checkpoints.weights import load_for_training
from relation_rcnn.data import read_image
from relation_rcnn.data.named_splits import Datasets
from relation_rcnn.deployment.export_run import export
from relation_rcnn.inference.predict_run import predict_with
from relation_rcnn.inference.sources import find_sources
from relation_rcnn.inference.torch_backend import TorchBackend
from relation_rcnn.layers import DuplicateRemoval, RelationModule
from relation_rcnn.layers.geometry import relative_embedding
from relation_rcnn.modeling import LearnedNMS, SoftNMS
from relation_rcnn.paths import TINY
from relation_rcnn.speed import autocast, choose_precision
from relation_rcnn.training.trainer import Trainer
from relation_rcnn.training.training_data import TrainingData

from . import authors, crowds, subjects
from .subjects import STOCK, config
from .timing import DEVICE, Cost, hardware, header, now, race, row


def report(what: str, baseline: Cost, ours: Cost, *, per: int = 1) -> None:
    times = (f"{cost.ms / per:.1f}" for cost in (baseline, ours))
    row(what, *times, f"**{baseline.ms / ours.ms:.2f}x**", f"{baseline.mb:.0f}", f"{ours.mb:.0f}")


def layers() -> None:
    modules = [RelationModule(1024).to(DEVICE) for _ in range(2)]
    features, boxes = torch.randn(1000, 1024, device=DEVICE), subjects.clustered_boxes(1000)

    def plain(count: int) -> torch.Tensor:
        x, embedding = features, relative_embedding(boxes, boxes, 64)  # shared, as in their release
        for module in modules[:count]:
            x = authors.relation(module, x, embedding)
        return x

    def fast(count: int) -> torch.Tensor:
        x = features
        for module in modules[:count]:
            x = module(x, boxes)
        return x

    with torch.no_grad():
        for count, what in ((1, "One relation module"), (2, "The head's two modules")):
            costs = race({"plain": partial(plain, count), "fast": partial(fast, count)})
            report(f"{what}, N = 1,000, against the authors' order", *costs.values())
    steps = {"plain": lambda: plain(2).sum().backward(), "fast": lambda: fast(2).sum().backward()}
    report("The same two, forward and backward", *race(steps, 3).values())

    scene = subjects.predictions(1000, 80)
    paper = DuplicateRemoval(1024).to(DEVICE)
    contenders: dict[str, Callable[[], object]] = {
        "paper": lambda: authors.duplicate_removal(paper, scene.boxes[:, 0], *scene[1:3]),
        "soft": partial(SoftNMS(score_threshold=0.01), scene),
        "learned": partial(LearnedNMS(feature_dim=1024).to(DEVICE).eval(), scene),
    }
    with torch.no_grad():
        costs = race(contenders, 9)
    report("`LearnedNMS`, 80 classes, against the authors' form", costs["paper"], costs["learned"])
    report("The same, against our `SoftNMS`", costs["soft"], costs["learned"])


def tuned_stock(cfg: CfgNode) -> Callable[[np.ndarray], object]:
    """What a stock user gets from channels-last and autocast alone."""
    predictor = DefaultPredictor(cfg)
    predictor.model.to(memory_format=torch.channels_last)
    return autocast(torch.device(DEVICE), choose_precision(cfg))(predictor)


def inference(name: str, file: str | None, weights: str | None, files: list[str]) -> None:
    images, stock_cfg = [read_image(path) for path in files], config(file, weights, STOCK)
    stock = DefaultPredictor(stock_cfg)
    contenders: dict[str, Callable[[np.ndarray], object]] = {
        f"`Detector`, {name}, against `DefaultPredictor`": Detector(weights, file)
    }
    if choose_precision(stock_cfg) != torch.float32:
        full = Detector(weights, file, opts=["MODEL.PRECISION", "float32"])
        contenders["The same in float32"] = full
    contenders["Stock in our precision and channels-last, against stock"] = tuned_stock(stock_cfg)
    # Two at a time: the kernels of more models would push each other out of oneDNN's cache.
    for what, other in contenders.items():
        pair = {"stock": stock, "other": other}
        costs = race({k: partial(lambda p: [p(i) for i in images], p) for k, p in pair.items()})
        report(what, *costs.values(), per=len(images))
    share = refiner_share(Detector(weights, file), images)
    row(f"The refiner's share of `Detector`'s time, {name}", "", "", f"{share:.0%}", "", "")


def refiner_share(detector: Detector, images: list[np.ndarray]) -> float:
    assert isinstance(detector.backend, TorchBackend)
    refiner, spent = detector.backend.model.roi_heads.refiner, []
    detector(images)
    refiner.register_forward_pre_hook(lambda *_: spent.append(-now()))
    refiner.register_forward_hook(lambda *_: spent.append(now()))
    start = now()
    detector(3 * images)
    return sum(spent) / (now() - start)


def exported(files: list[str], scratch: Path) -> None:
    export(output=scratch / "model.onnx")
    images = [read_image(path) for path in files]
    detectors = Detector(opts=["MODEL.PRECISION", "float32"]), Detector(scratch / "model.onnx")
    costs = race({str(i): partial(detector, images) for i, detector in enumerate(detectors)}, 3)
    what = "ONNX Runtime, tiny, against our float32 `Detector`"
    report(what, costs["0"], costs["1"]._replace(mb=math.nan), per=len(images))


def folder(
    name: str, file: str | None, weights: str | None, files: list[str], scratch: Path
) -> None:
    stock, detector = DefaultPredictor(config(file, weights, STOCK)), Detector(weights, file)
    stock.model.roi_heads.box_predictor.test_score_thresh = 0.5  # as its demo sets it

    def demo_loop() -> None:
        for path in files:
            image = stock_read_image(path, format="BGR")
            found = stock(image)["instances"].to("cpu")
            drawn = Visualizer(image[:, :, ::-1]).draw_instance_predictions(found)
            drawn.save(str(scratch / Path(path).name))

    def ours() -> None:
        predict_with(detector, find_sources(files, scratch / "ours"), scratch / "ours")

    costs = race({"stock": demo_loop, "ours": ours}, 2)
    report(f"`predict` on a folder, {name}, against the demo loop", *costs.values(), per=len(files))


def training(name: str, file: str | None, weights: str | None, data: Path, scratch: Path) -> None:
    shared = {"DATASETS.ROOT": str(data), "OUTPUT_DIR": str(scratch), "SOLVER.IMS_PER_BATCH": 2}
    cfg = config(file, weights, shared | {"DATALOADER.NUM_WORKERS": 0})
    splits = Datasets(cfg).train()
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(splits[0].classes)
    stock_cfg = cfg.clone()
    stock_cfg.merge_from_list([word for pair in STOCK.items() for word in pair])
    stock_cfg.DATASETS.TRAIN = (splits[0].register(),)
    batch = next(iter(Trainer.build_train_loader(stock_cfg)))
    one_batch = {"build_train_loader": staticmethod(lambda cfg: itertools.repeat(batch))}
    trainers = {
        "stock": type("Stock", (DefaultTrainer,), one_batch)(stock_cfg),
        "ours": type("Ours", (Trainer,), one_batch)(cfg, TrainingData(splits, [])),
    }
    for trainer in trainers.values():
        load_for_training(trainer.model, read_checkpoint(cfg.MODEL.WEIGHTS))
    with EventStorage():
        costs = race({key: trainer.run_step for key, trainer in trainers.items()}, 3)
    report(f"A training step, {name}, against `DefaultTrainer`", *costs.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help="layers, inference, folder, training, onnx; default: all"
    )
    parser.add_argument("--data", type=Path, help="a dataset; default: generated images")
    parser.add_argument("--r50-weights", help="from benchmarks.r50; without them, no R50 rows")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(hardware())
    header("What", "Baseline, ms", "Ours, ms", "Speed-up", "Baseline, MB", "Ours, MB")
    parts = args.parts or ["layers", "inference", "folder", "training", "onnx"]
    if "layers" in parts:
        layers()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        data = args.data or crowds.write_dataset(scratch / "data", {"train": 4, "val": 24}, (3, 10))
        records = Datasets(config(TINY, None, {"DATASETS.ROOT": str(data)})).test()[0].records
        files = [record["file_name"] for record in records]
        models: list[tuple[str, str | None, str | None, int]] = [("tiny", TINY, None, 24)]
        if args.r50_weights:
            r50 = subjects.with_every_part(args.r50_weights, scratch / "r50.pth")
            models.insert(0, ("R50-FPN", None, r50, 3))
        for title, file, weights, count in models:
            if "inference" in parts:
                inference(title, file, weights, files[:count])
            if "folder" in parts:
                folder(title, file, weights, files[:count], scratch)
            if "training" in parts:
                training(title, file, weights, data, scratch)
        if "onnx" in parts:
            exported(files[:24], scratch)


if __name__ == "__main__":
    main()
