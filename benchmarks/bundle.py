"""Remake the bundled model: python -m benchmarks.bundle --data DIR"""

from relation_rcnn.checkpoints.format import read_checkpoint, write_checkpoint
from relation_rcnn.checkpoints.settings import Settings
from relation_rcnn.outputs.console import messages
from relation_rcnn.paths import BUNDLED_MODEL, PREFIX, TINY, WEIGHTS

from .detectors import parse_arguments


def main() -> None:
    with messages():
        trained = read_checkpoint(str(parse_arguments(__doc__).checkpoint("voc5", "default")))
    path = WEIGHTS / BUNDLED_MODEL.removeprefix(PREFIX)
    weights = {name: value.half() for name, value in trained.weights.items()}
    names = trained.class_names or []
    write_checkpoint(path, weights, Settings(TINY).cfg, names, photos=trained.photos)
    print(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    main()
