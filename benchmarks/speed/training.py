"""One step of training."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from detectron2.engine import DefaultTrainer
from detectron2.utils.events import EventStorage

from relation_rcnn.checkpoints.format import read_checkpoint
from relation_rcnn.checkpoints.keywords import as_opts
from relation_rcnn.checkpoints.weights import load_for_training
from relation_rcnn.data.named_splits import Datasets
from relation_rcnn.training.trainer import Trainer
from relation_rcnn.training.training_data import TrainingData

from ..subjects import STOCK, config
from .comparison import Comparison, raced
from .models import Model


def step(model: Model, scratch: Path) -> Iterator[Comparison]:
    shared = {"DATASETS.ROOT": model.data, "OUTPUT_DIR": str(scratch), "SOLVER.IMS_PER_BATCH": 2}
    cfg = config(None, model.weights, shared | {"DATALOADER.NUM_WORKERS": 0})
    splits = Datasets(cfg).train()
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(splits[0].classes)
    stock_cfg = cfg.clone()
    stock_cfg.merge_from_list(as_opts(STOCK))
    stock_cfg.DATASETS.TRAIN = (splits[0].register(),)
    batch = next(iter(Trainer.build_train_loader(stock_cfg)))
    one_batch = {"build_train_loader": staticmethod(lambda cfg: itertools.repeat(batch))}
    stock = type("Stock", (DefaultTrainer,), one_batch)(stock_cfg)
    ours = type("Ours", (Trainer,), one_batch)(cfg, TrainingData(splits, []))
    for trainer in stock, ours:
        load_for_training(trainer.model, read_checkpoint(cfg.MODEL.WEIGHTS))
    title = f"{model.name}: a training step, against `DefaultTrainer`"
    with EventStorage():
        found = raced(title, stock.run_step, ours.run_step, rounds=model.rounds)
    yield found
