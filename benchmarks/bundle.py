"""Remake the bundled model: python -m benchmarks.bundle --data DIR"""

from relation_rcnn.engine.checkpoints import read_checkpoint, write_checkpoint
from relation_rcnn.engine.configs import TINY, default_config, merge_file
from relation_rcnn.engine.console import messages
from relation_rcnn.paths import BUNDLED_MODEL, PREFIX, WEIGHTS

from .detectors import parse_arguments


def main() -> None:
    with messages():
        trained = parse_arguments(__doc__).checkpoint("voc5", "late")
    checkpoint, cfg = read_checkpoint(str(trained)), default_config()
    merge_file(cfg, TINY)
    path = WEIGHTS / BUNDLED_MODEL.removeprefix(PREFIX)
    weights = {name: value.half() for name, value in checkpoint.weights.items()}
    write_checkpoint(path, weights, cfg, checkpoint.class_names or [])
    print(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    main()
