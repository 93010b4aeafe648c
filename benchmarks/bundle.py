"""Remake the bundled model: python -m benchmarks.bundle --data DIR"""

from relation_rcnn.checkpoints.format import write_checkpoint
from relation_rcnn.checkpoints.settings import Settings
from relation_rcnn.modeling import LearnedNMS
from relation_rcnn.outputs.console import messages
from relation_rcnn.paths import BUNDLED_MODEL, PREFIX, TINY, WEIGHTS
from relation_rcnn.upgrading.fitting import fit_to_detector

from .detectors import parse_arguments


def main() -> None:
    workshop = parse_arguments(__doc__)
    with messages():
        cfg, model, class_names = workshop.model("voc5", "late")
        views = workshop.scenes("voc5", "train", "late")
        model.roi_heads.postprocessor = fit_to_detector(LearnedNMS(cfg).to(model.device), views)
    path = WEIGHTS / BUNDLED_MODEL.removeprefix(PREFIX)
    weights = {name: value.half() for name, value in model.state_dict().items()}
    write_checkpoint(path, weights, Settings(TINY).cfg, class_names)
    print(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    main()
