"""The trained detectors behind the accuracy benchmark. Every step is kept, and resumes."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch

from relation_rcnn.checkpoints.building import Loaded, load_model
from relation_rcnn.checkpoints.merging import as_opts
from relation_rcnn.checkpoints.settings import Settings
from relation_rcnn.data.named_splits import Datasets
from relation_rcnn.evaluation.evaluator import Evaluator
from relation_rcnn.inference.torch_backend import TorchBackend
from relation_rcnn.paths import TINY
from relation_rcnn.training.train_run import train
from relation_rcnn.upgrading.cache import CachedPredictions, cache_predictions
from relation_rcnn.upgrading.fitting import views_of

from . import crowds
from .splits import cut
from .subjects import STOCK

STEPS = {"aquarium": 3000, "voc5": 4000, "bccd": 800, "crowds": 300}
RELATION = {"MODEL.POSTPROCESSOR.LEARNED_NMS.PRETRAINED": False, "SOLVER.RELATION_LR_FACTOR": 1.0}
# The "late" variant takes over the stock run for its last steps, at the rate that it had reached.
LATE_STEPS, LATE_RATES = 1000, {"aquarium": 1e-4, "voc5": 6e-5}
THRESHOLD = 0.001  # on final scores, for every method
# Crowds train on windows with the usual number of proposals, and are tested whole.
CROWD_TRAINING = {"TEST.DETECTIONS_PER_IMAGE": 100, "INPUT.TRAIN_WINDOW": 256}
CROWD_TESTING = {"TEST.DETECTIONS_PER_IMAGE": 600}
CROWD_SIZE = {"INPUT.MIN_SIZE_TRAIN": (560, 720), "INPUT.MIN_SIZE_TEST": crowds.SIDE}


def parse_arguments(description: str | None) -> "Workshop":
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="holds aquarium, voc5 and bccd")
    parser.add_argument("--output", type=Path, default=Path("output/accuracy"))
    args = parser.parse_args()
    return Workshop(args.data, args.output)


class Workshop:
    def __init__(self, data: Path, output: Path) -> None:
        self.source, self.output = data, output

    def data(self, name: str) -> Path:
        target = self.output / "data" / name
        if name != "crowds":
            return cut(self.source / name, target)
        if not (target / "annotations" / "test.json").exists():
            crowds.write_dataset(target, {"train": 16, "val": 3, "test": 8})
        return target

    def checkpoint(self, name: str, variant: str = "stock", file: str = "model_final") -> Path:
        folder = self.output / name / variant
        if not (folder / "results.json").exists():
            run = {"DATASETS.ROOT": self.data(name), "OUTPUT_DIR": folder, "MODEL.WEIGHTS": ""}
            length = {"SOLVER.MAX_ITER": STEPS[name], "TEST.EVAL_PERIOD": 0}
            crowd = CROWD_TRAINING | CROWD_SIZE if name == "crowds" else {}
            train(
                TINY, None, as_opts(run | length | crowd | self._recipe(name, variant)), resume=True
            )
        return folder / f"{file}.pth"

    def _recipe(self, name: str, variant: str) -> dict[str, Any]:
        if variant != "late":
            return {"stock": STOCK, "relation": RELATION}[variant]
        return RELATION | {
            "MODEL.WEIGHTS": self.checkpoint(
                name, file=f"model_{STEPS[name] - LATE_STEPS - 1:07d}"
            ),
            "SOLVER.MAX_ITER": LATE_STEPS,
            "SOLVER.WARMUP_ITERS": 50,
            "SOLVER.BASE_LR": LATE_RATES[name],
            "SOLVER.POSTPROCESSOR_LR_FACTOR": 40.0,
        }

    def model(self, name: str, variant: str = "stock", file: str = "model_final") -> Loaded:
        settings = {
            "DATASETS.ROOT": self.data(name),
            "MODEL.ROI_HEADS.NAME": "RelationROIHeads",
            "MODEL.ROI_HEADS.SCORE_THRESH_TEST": THRESHOLD,
        } | (CROWD_TESTING if name == "crowds" else {})
        return load_model(
            Settings.for_weights(None, str(self.checkpoint(name, variant, file)), as_opts(settings))
        )

    def evaluator(self, name: str, split: str) -> Evaluator:
        cfg, _, classes = self.model(name)
        return Evaluator(cfg, Datasets(cfg).test(split)[0], classes)

    def scenes(
        self, name: str, split: str, variant: str = "stock", file: str = "model_final"
    ) -> list[CachedPredictions]:
        """The training split comes as the views that `upgrade` would take."""
        path = self.output / name / variant / f"scenes_{file}_{split}.pt"
        if not path.exists():
            cfg, model, _ = self.model(name, variant, file)
            records = Datasets(cfg).test(split)[0].records
            rng = np.random.default_rng(0) if split == "train" else None
            records = views_of(records, rng) if rng else records
            torch.save(cache_predictions(TorchBackend(cfg, model), records, THRESHOLD, rng), path)
        return torch.load(path, weights_only=False)  # written just above
