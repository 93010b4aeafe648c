"""How time and memory grow with the input: python -m benchmarks.growth"""

import warnings
from functools import partial

import cv2
import torch

from relation_rcnn import Detector
from relation_rcnn.data import read_image
from relation_rcnn.layers import RelationModule
from relation_rcnn.modeling import LearnedNMS
from relation_rcnn.paths import SAMPLE_IMAGE

from . import subjects
from .timing import DEVICE, Cost, hardware, header, race, row


def report(what: str, costs: dict[str, Cost]) -> None:
    first = next(iter(costs.values()))
    for size, cost in costs.items():
        row(what, size, f"{cost.ms:.1f}", f"{cost.ms / first.ms:.1f}x", f"{cost.mb:.0f}")
        what = ""


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore")
    print(hardware())
    header("What", "Size", "ms", "Against the first size", "Peak MB")
    module = RelationModule(1024).to(DEVICE)
    inputs = {
        f"{n:,} proposals": (torch.randn(n, 1024, device=DEVICE), subjects.clustered_boxes(n))
        for n in (100, 1000, 10000)
    }
    report("A relation module", race({k: partial(module, *v) for k, v in inputs.items()}, 1))

    learned = LearnedNMS(feature_dim=1024).to(DEVICE).eval()
    for scenes in (
        {f"{k:,} classes": subjects.predictions(1000, k) for k in (1, 80, 1203)},
        {f"{n:,} proposals": subjects.predictions(n, 80) for n in (100, 1000, 10000)},
    ):
        report("`LearnedNMS`", race({k: partial(learned, v) for k, v in scenes.items()}, 9))

    detector, photo = Detector(), read_image(SAMPLE_IMAGE)
    small, large = cv2.resize(photo, (640, 480)), cv2.resize(photo, (4000, 3000))
    for images in (
        {f"a list of {n}": [small] * n for n in (1, 4, 16)},
        {"0.3 megapixels": [small], "12 megapixels": [large]},
    ):
        report("`Detector`, tiny", race({k: partial(detector, v) for k, v in images.items()}))


if __name__ == "__main__":
    main()
