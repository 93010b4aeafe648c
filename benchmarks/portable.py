"""Remake the packaged portable learned NMS: python -m benchmarks.portable --data DIR"""

import torch

from relation_rcnn.modeling import LearnedNMS
from relation_rcnn.outputs.console import messages
from relation_rcnn.paths import PORTABLE_NMS
from relation_rcnn.seeding import seeded
from relation_rcnn.upgrading.frozen_detector import (
    CachedPredictions,
    FrozenDetector,
    View,
    random_views,
)
from relation_rcnn.upgrading.nms_fitting import fit_parameters

from .detectors import STEPS, Detectors, parse_arguments

VIEWS, CROWD_VIEWS = (
    600,
    30,
)  # of a dataset's training images; as many again are of its tuning images
HALF_TRAINED = "model_0000999"  # a weaker detector, for variety


def predictions_of(detectors: Detectors, name: str) -> list[CachedPredictions]:
    """One dataset's share: training views, and the tuning images, which no detector has seen."""
    detector = FrozenDetector(*detectors.model(name))
    count = CROWD_VIEWS if name == "crowds" else VIEWS
    views = random_views(detectors.split(name, "train").records, count, detector.cfg)
    seen = detector.cache(views, name)
    if name == "crowds":
        return seen
    tuning = [View(record) for record in detectors.split(name, "val").records]
    unseen = detector.cache(tuning, name)
    if STEPS[name] > 1000:
        unseen += FrozenDetector(*detectors.model(name, file=HALF_TRAINED)).cache(tuning, name)
    return seen + [unseen[index] for index in torch.randint(len(unseen), [VIEWS])]


def train_portable(cache: list[CachedPredictions]) -> dict[str, torch.Tensor]:
    learned = LearnedNMS(feature_dim=1, appearance=False, pretrained=False)
    names = learned.portable_state()
    parameters = [value for name, value in learned.named_parameters() if name in names]
    fit_parameters(learned, parameters, cache, 1500, weight_decay=0.5)
    return learned.portable_state()


def main() -> None:
    detectors = parse_arguments(__doc__)
    with messages(), seeded(0):
        cache = [image for name in STEPS for image in predictions_of(detectors, name)]
        torch.save(train_portable(cache), PORTABLE_NMS)
    print(f"Wrote {PORTABLE_NMS}")


if __name__ == "__main__":
    main()
