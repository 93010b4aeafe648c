"""Remake the bundled model: python -m benchmarks.bundle --data DIR

DIR holds voc5 and coco_photos, which the model card describes. It resumes.
"""

from relation_rcnn.checkpoints.format import read_checkpoint, write_checkpoint
from relation_rcnn.checkpoints.settings import Settings
from relation_rcnn.paths import BUNDLED_MODEL, PREFIX, TINY, WEIGHTS
from relation_rcnn.training.train_run import train

from .detectors import parse_arguments

WIDE = {"SOLVER.MAX_ITER": 3500, "DATASETS.HOLD_OUT": "none", "MODEL.REFINER.ENABLED": False}
VOC = {"SOLVER.MAX_ITER": 2500, "SOLVER.BASE_LR": 3e-4, "TEST.EVAL_PERIOD": 0}


def main() -> None:
    detectors, start = parse_arguments(__doc__), ""
    for data, recipe in (detectors.source / "coco_photos", WIDE), (detectors.data("voc5"), VOC):
        output = detectors.output / "bundle" / data.name
        opts = recipe | {"MODEL.WEIGHTS": start}
        train(data=data, output=output, config_file=TINY, opts=opts, resume=True)
        start = str(output / "model_final.pth")
    trained, path = read_checkpoint(start), WEIGHTS / BUNDLED_MODEL.removeprefix(PREFIX)
    weights = {name: value.half() for name, value in trained.weights.items()}
    names = trained.class_names or []
    write_checkpoint(path, weights, Settings(TINY).cfg, names, photos=trained.photos)
    print(f"Wrote {path} ({path.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    main()
