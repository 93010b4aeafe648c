"""A task that only relations can solve: python -m benchmarks.odd_one_out

Each image has five discs. Four share a colour and are "common", and the fifth is "odd". The colours
are drawn anew for each image, so no disc alone says which it is.
Each head is fine-tuned from the bundled model, as `train` does by default.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY
from torch import Tensor

from relation_rcnn.cli.tuning import tune_process
from relation_rcnn.layers import RelationModule
from relation_rcnn.layers.contrast import Contrast
from relation_rcnn.layers.tiled.factors import BoxPairs
from relation_rcnn.modeling import RelationBoxHead
from relation_rcnn.paths import TINY
from relation_rcnn.training.train_run import train

from .splits import write_split
from .timing import header, row

SIDE, CELLS, DISCS = 224, 4, 5
CLASSES = ["common", "odd"]
RECIPE = {
    "MODEL.REFINER.ENABLED": False,
    "MODEL.POSTPROCESSOR.NAME": "NMS",
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 64,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 64,
    "INPUT.MIN_SIZE_TRAIN": (SIDE, SIDE),
    "INPUT.MIN_SIZE_TEST": SIDE,
    "INPUT.TRAIN_WINDOW": 0,
    "SOLVER.MAX_ITER": 500,
    "TEST.EVAL_PERIOD": 0,
}
HEADS: dict[str, dict[str, Any]] = {
    "A stock head": {"MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead"},
    "The paper's relation modules alone": {"MODEL.RELATION.CONTRAST": False},
    "The default head, each proposal seeing only itself": {
        "MODEL.ROI_BOX_HEAD.NAME": "UnrelatedBoxHead"
    },
    "The default head": {},
    "The default head, from ImageNet weights alone": {"MODEL.WEIGHTS": ""},
}


class _UnrelatedModule(RelationModule):
    def forward(self, features: Tensor, boxes: Any, attention_mask: Any = None) -> Tensor:
        others = ~torch.eye(len(features), dtype=torch.bool, device=features.device)
        return super().forward(features, BoxPairs(boxes.boxes), others)


class _UnrelatedContrast(Contrast):
    def differences(self, features: Tensor, appearance: Tensor, num_keys: int | None) -> Tensor:
        return self.value(F.layer_norm(appearance, appearance.shape[1:]))


@ROI_BOX_HEAD_REGISTRY.register()
class UnrelatedBoxHead(RelationBoxHead):
    """The control: the default head's layers, with nothing passing between proposals."""

    def forward(self, x: Tensor, boxes: list[Tensor], num_keys: Sequence[int | None]) -> Tensor:
        swaps = {RelationModule: _UnrelatedModule, Contrast: _UnrelatedContrast}
        for module in self.modules():
            module.__class__ = swaps.get(type(module), type(module))
        return super().forward(x, boxes, num_keys)


def write_dataset(root: Path, sizes: dict[str, int]) -> Path:
    """`sizes` gives each split's number of images."""
    rng = np.random.default_rng(0)
    for split, count in sizes.items():
        (root / split).mkdir(parents=True, exist_ok=True)
        records = []
        for index in range(count):
            image, labels = _discs(rng)
            path = root / split / f"{split}{index}.png"
            cv2.imwrite(str(path), image)
            records.append(
                {"file_name": path, "width": SIDE, "height": SIDE, "annotations": labels}
            )
        write_split(root, split, records, CLASSES)
    return root


def _discs(rng: np.random.Generator) -> tuple[np.ndarray, list[dict[str, Any]]]:
    image, labels = np.full((SIDE, SIDE, 3), 40, np.uint8), []
    hues = (rng.integers(180) + np.array([0, rng.integers(45, 136)])) % 180
    hsv = np.array([[[hue, 220, 230] for hue in hues]], np.uint8)
    colors = cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)[0].tolist()
    for number, cell in enumerate(rng.permutation(CELLS**2)[:DISCS]):
        centre = (np.array(divmod(cell, CELLS)) + 0.5) * SIDE / CELLS + rng.integers(-8, 9, 2)
        (x, y), radius, odd = centre.astype(int).tolist(), int(rng.integers(12, 18)), number == 0
        cv2.circle(image, (x, y), radius, colors[odd], -1, cv2.LINE_AA)
        box = [x - radius, y - radius, 2 * radius + 1, 2 * radius + 1]
        labels.append({"bbox": box, "category_id": int(odd), "iscrowd": 0})
    return image, labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output/odd_one_out"))
    output = parser.parse_args().output
    tune_process()
    data, results = write_dataset(output / "data", {"train": 400, "val": 100}), {}
    for index, (title, head) in enumerate(HEADS.items()):
        folder = output / str(index)
        run = train(data=data, output=folder, config_file=TINY, opts=RECIPE | head, resume=True)
        results[title] = run.results["bbox"]
    header("Box head", "AP50", "AP")
    for title, result in results.items():
        row(title, f"{result['AP50']:.1f}", f"{result['AP']:.1f}")


if __name__ == "__main__":
    main()
