"""Remake the packaged portable learned NMS: python -m benchmarks.portable --data DIR"""

import numpy as np
import torch

from relation_rcnn.modeling import LearnedNMS
from relation_rcnn.outputs.console import messages
from relation_rcnn.paths import PORTABLE_NMS
from relation_rcnn.upgrading.cache import CachedPredictions
from relation_rcnn.upgrading.fitting import fit

from .detectors import STEPS, Workshop, parse_arguments

SCENES_A_DATASET, CROWD_SCENES = 1200, 30
HALF_TRAINED = "model_0000999"  # a weaker detector, for variety


def material(workshop: Workshop, name: str) -> list[CachedPredictions]:
    """One dataset's share: training views, and the tuning images, which no detector has seen."""
    scenes = workshop.scenes(name, "train")
    if name == "crowds":
        return scenes[:CROWD_SCENES]
    unseen = workshop.scenes(name, "val")
    if STEPS[name] > 1000:
        unseen += workshop.scenes(name, "val", file=HALF_TRAINED)
    rng, half = np.random.default_rng(0), SCENES_A_DATASET // 2
    return [part[i] for part in (scenes, unseen) for i in rng.integers(len(part), size=half)]


def train_portable(scenes: list[CachedPredictions], seed: int = 0) -> dict[str, torch.Tensor]:
    torch.manual_seed(seed)
    learned = LearnedNMS(feature_dim=1, appearance=False, pretrained=False)
    learned.to(scenes[0].predictions.scores.device)
    names = learned.portable_state()
    parameters = [value for name, value in learned.named_parameters() if name in names]
    fit(learned, parameters, scenes, steps=1500, weight_decay=0.5, seed=seed)
    return {name: value.cpu() for name, value in learned.portable_state().items()}


def main() -> None:
    workshop = parse_arguments(__doc__)
    with messages():
        scenes = [scene for name in STEPS for scene in material(workshop, name)]
        torch.save(train_portable(scenes), PORTABLE_NMS)
    print(f"Wrote {PORTABLE_NMS}")


if __name__ == "__main__":
    main()
