"""Training on windows of large images, and without: python -m benchmarks.windows --data DIR

A dataset's photos are packed into mosaics. The tiny model is trained on those of the training
split, for the same steps either way, and its last weights are scored on those of the test split.
The refiner is off, since fitting it would take as long as the training. It resumes.
"""

import argparse
import json
from pathlib import Path

import cv2

import relation_rcnn
from relation_rcnn.cli.tuning import tune_process
from relation_rcnn.data import load_dataset

from .mosaics import mosaics, some_photos
from .splits import write_split
from .timing import hardware, header, row

WIDTH, HEIGHT = 2560, 1920
ARMS = {"windows": {}, "whole": {"INPUT.TILE.ENABLED": False}}


def write_mosaics(source: Path, target: Path, test_photos: int) -> None:
    """The test photos' mosaics are written as "val", so that `train` scores them at its end."""
    dataset = load_dataset(source)
    splits = {
        "train": dataset.splits["train"],
        "val": some_photos(dataset.splits["test"], test_photos),
    }
    for name, photos in splits.items():
        (target / name).mkdir(parents=True, exist_ok=True)
        records = []
        for index, (image, record) in enumerate(mosaics(photos, WIDTH, HEIGHT)):
            file = str(target / name / f"{index}.jpg")
            cv2.imwrite(file, image)
            records.append(record | {"file_name": file, "width": WIDTH, "height": HEIGHT})
        write_split(target, name, records, dataset.classes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="with train and test splits")
    parser.add_argument("--output", type=Path, default=Path("output/windows"))
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--photos", type=int, default=60, help="of the test split, at random")
    args = parser.parse_args()
    tune_process()
    data = args.output / "data"
    if not (data / "annotations" / "val.json").exists():
        write_mosaics(args.data, data, args.photos)
    short = {
        "SOLVER.MAX_ITER": args.steps,
        "TEST.EVAL_PERIOD": args.steps,  # one validation, which therefore chooses nothing
        "MODEL.REFINER.ENABLED": False,
    }
    for name, opts in ARMS.items():
        relation_rcnn.train(data=data, output=args.output / name, opts=short | opts, resume=True)
    tiled = args.output / "whole_on_tiles"
    if not (tiled / "results.json").exists():
        side = relation_rcnn.Detector(args.output / "windows" / "model_final.pth").tile
        weights = args.output / "whole" / "model_final.pth"
        relation_rcnn.evaluate(weights=weights, data=data, tile=side, output=tiled)
    print(f"{hardware()}. {args.steps} steps.")
    header("Trained on", "Scored on", "AP", "AP50")
    for *titles, name in (
        ("Windows (the default)", "Tiles", "windows"),
        ("Whole images", "Whole images", "whole"),
        ("Whole images", "The same tiles", tiled.name),
    ):
        result = json.loads((args.output / name / "results.json").read_text())["bbox"]
        row(*titles, f"{result['AP']:.1f}", f"{result['AP50']:.1f}")


if __name__ == "__main__":
    main()
