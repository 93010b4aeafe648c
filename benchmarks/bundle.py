"""Remake the bundled model: python -m benchmarks.bundle --data DIR"""

from relation_rcnn.engine.checkpoints import write_checkpoint
from relation_rcnn.engine.configs import TINY, typed_config
from relation_rcnn.engine.console import messages
from relation_rcnn.engine.fitting import fit_to_detector
from relation_rcnn.modeling import LearnedNMS
from relation_rcnn.paths import BUNDLED_MODEL, PREFIX, WEIGHTS

from .detectors import parse_arguments


def main() -> None:
    workshop = parse_arguments(__doc__)
    with messages():
        cfg, model, class_names = workshop.model("voc5", "late")
        views = workshop.scenes("voc5", "train", "late")
        model.roi_heads.postprocessor = fit_to_detector(LearnedNMS(cfg).to(model.device), views)
    path = WEIGHTS / BUNDLED_MODEL.removeprefix(PREFIX)
    weights = {name: value.half() for name, value in model.state_dict().items()}
    write_checkpoint(path, weights, typed_config(TINY, []), class_names)
    print(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    main()
