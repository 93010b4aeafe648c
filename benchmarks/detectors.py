"""The trained detectors behind the benchmarks. Every step is kept, and resumes."""

import argparse
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from relation_rcnn.checkpoints import from_torchvision
from relation_rcnn.checkpoints.building import Loaded, load_model
from relation_rcnn.checkpoints.keywords import as_opts
from relation_rcnn.checkpoints.settings import Settings
from relation_rcnn.cli.tuning import tune_process
from relation_rcnn.data.named_splits import Datasets, Split
from relation_rcnn.paths import TINY
from relation_rcnn.training.train_run import train
from relation_rcnn.upgrading.frozen_detector import THRESHOLD
from relation_rcnn.upgrading.stock_heads import RELATION_HEADS
from relation_rcnn.upgrading.upgrade_run import upgrade

from . import crowds
from .splits import cut
from .subjects import STOCK

R50 = str(Path(__file__).with_name("r50_fpn.yaml"))
STEPS = {"aquarium": 3000, "voc5": 4000, "bccd": 800, "crowds": 300}
# The stock detectors train from ImageNet weights, with Detectron2's usual box loss.
STOCK_RECIPE = STOCK | {
    "MODEL.WEIGHTS": "",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE": "smooth_l1",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT": 1.0,
}
# At least as long as `upgrade` takes, at a quarter of the first run's learning rate.
MORE_STEPS = {"SOLVER.MAX_ITER": 800, "SOLVER.BASE_LR": 1e-4, "SOLVER.WARMUP_ITERS": 30}
# Crowds train on windows with the usual number of proposals, and are tested whole.
CROWD_TRAINING = {"TEST.DETECTIONS_PER_IMAGE": 100, "INPUT.TRAIN_WINDOW": 256}
CROWD_SIZE = {"INPUT.MIN_SIZE_TRAIN": (560, 720), "INPUT.MIN_SIZE_TEST": crowds.SIDE}
CROWD_TESTING = {"TEST.DETECTIONS_PER_IMAGE": 600}


def parse_arguments(description: str | None) -> "Detectors":
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="holds aquarium, voc5 and bccd")
    parser.add_argument("--output", type=Path, default=Path("output/accuracy"))
    args = parser.parse_args()
    tune_process()
    return Detectors(args.data, args.output)


class Detectors:
    """Makes each dataset and detector in `output` when it is first asked for."""

    def __init__(self, data: Path, output: Path) -> None:
        self.source, self.output = data, output

    def data(self, name: str) -> Path:
        target = self.output / "data" / name
        if name != "crowds":
            return cut(self.source / name, target)
        if not (target / "annotations" / "test.json").exists():
            crowds.write_dataset(target, {"train": 16, "val": 3, "test": 8})
        return target

    def split(self, name: str, split: str) -> Split:
        return Datasets(Settings(None, ["DATASETS.ROOT", self.data(name)]).cfg).test(split)[0]

    def checkpoint(self, name: str, variant: str = "stock", file: str = "model_final") -> Path:
        """A detector trained on a dataset.

        Args:
            variant: "stock", "cascade", "longer" or "r50".
                With "+upgrade" after it, or "+nms" for no refiner, that one upgraded.
        """
        folder = self.output / name / variant
        if not (folder / "results.json").exists():
            base, _, part = variant.partition("+")
            if part:
                start, opts = self.checkpoint(name, base), {"MODEL.REFINER.ENABLED": part != "nms"}
                upgrade(data=self.data(name), output=folder, weights=start, opts=opts)
            else:
                train(
                    data=self.data(name),
                    output=folder,
                    config_file=R50 if variant == "r50" else TINY,
                    opts={"TEST.EVAL_PERIOD": 0} | self._recipe(name, variant),
                    resume=True,
                )
        return folder / f"{file}.pth"

    def model(self, name: str, variant: str = "stock", file: str = "model_final") -> Loaded:
        """That checkpoint under relation ROI heads, keeping scores above THRESHOLD."""
        opts = {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": THRESHOLD}
        opts |= CROWD_TESTING if name == "crowds" else {}
        path = str(self.checkpoint(name, variant, file))
        settings = Settings.for_weights(None, path, as_opts(opts))
        heads = settings.cfg.MODEL.ROI_HEADS.NAME
        settings.require("MODEL.ROI_HEADS.NAME", RELATION_HEADS.get(heads, heads))
        return load_model(settings)

    def _recipe(self, name: str, variant: str) -> dict[str, Any]:
        length = {"SOLVER.MAX_ITER": STEPS[name]}
        if variant == "r50":
            return {"MODEL.WEIGHTS": self._detr_backbone()}
        if variant == "longer":
            return STOCK_RECIPE | MORE_STEPS | {"MODEL.WEIGHTS": self.checkpoint(name)}
        heads = {"MODEL.ROI_HEADS.NAME": "CascadeROIHeads"} if variant == "cascade" else {}
        crowd = CROWD_TRAINING | CROWD_SIZE if name == "crowds" else {}
        return STOCK_RECIPE | length | heads | crowd

    def _detr_backbone(self) -> Path:
        prefix, path = "model.backbone.conv_encoder.model.", self.output / "detr_r50.pth"
        weights = load_file(hf_hub_download("facebook/detr-resnet-50", "model.safetensors"))
        body = {k.replace(prefix, "backbone.body."): v for k, v in weights.items() if prefix in k}
        torch.save({"model": from_torchvision.convert(body)}, path)
        return path
