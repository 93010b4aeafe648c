"""Each feature, as a command and as a call: python -m benchmarks.features --data DIR [FEATURE...]

DIR is voc5. The bundled model runs once on a small input, and once on ten times the usual size,
which is taken as 20 photos and as aquarium's splits. Training and tiles have their own benchmarks.
"""

import argparse
import importlib
import itertools
import logging
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

import relation_rcnn
from relation_rcnn.data import inspect_dataset, load_dataset, read_image, summary
from relation_rcnn.paths import BUNDLED_MODEL

from .splits import write_split
from .timing import hardware, header, row


class Size(NamedTuple):
    photos: int  # to predict on, and the video's frames
    train: int
    val: int


SIZES = {"small": Size(2, 40, 12), "large": Size(200, 4500, 1300)}


class Feature(NamedTuple):
    command: str
    source: str  # a file or folder that `write_inputs` makes
    keywords: dict[str, Any] = {}


FEATURES = {
    "photos": Feature("predict", "jpg"),
    "16-bit": Feature("predict", "png"),
    "video": Feature("predict", "video.mp4"),
    "compare": Feature("predict", "jpg", {"compare": True}),
    "relations": Feature("predict", "jpg", {"show_relations": True}),
    "labels": Feature("predict", "jpg", {"save_labels": "yolo"}),
    "check": Feature("check", "dataset"),
    "eval": Feature("eval", "dataset"),
    "upgrade": Feature("upgrade", "dataset", {"weights": BUNDLED_MODEL}),
}


def write_inputs(source: Path, root: Path, size: Size) -> None:
    """Photos are repeated where there are too few, each time with other pixels."""
    dataset = load_dataset(source)
    for split, count in ("train", size.train), ("val", size.val):
        folder, records = root / "dataset" / split, []
        folder.mkdir(parents=True)
        for index, record in zip(range(count), itertools.cycle(dataset.splits[split])):
            gain = 1 - 0.05 * (index // len(dataset.splits[split]))
            path = folder / f"{split}{index}.jpg"
            cv2.imwrite(str(path), cv2.convertScaleAbs(read_image(record["file_name"]), alpha=gain))
            records.append(record | {"file_name": path})
        write_split(root / "dataset", split, records, dataset.classes)
    for name in "jpg", "png":
        (root / name).mkdir()
    video = cv2.VideoWriter(str(root / "video.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 5, (500, 376))
    for record in records[: size.photos]:
        image = read_image(shutil.copy(record["file_name"], root / "jpg"))
        deep = image.astype(np.uint16) * 16
        cv2.imwrite(str(root / "png" / f"{record['file_name'].stem}.png"), deep)
        video.write(cv2.resize(image, (500, 376)))
    video.release()


def as_command(feature: Feature, source: Path, output: Path) -> None:
    words: list[object] = [source] if feature.command == "predict" else ["--data", source]
    for name, value in (feature.keywords | {"output": output}).items():
        words += [f"--{name.replace('_', '-')}", *([] if value is True else [value])]
    command = sys.executable, "-m", "relation_rcnn", feature.command, *map(str, words)
    subprocess.run(command, check=True, stdout=sys.stderr)


def as_call(feature: Feature, source: Path, output: Path) -> None:
    if feature.command == "check":
        dataset = inspect_dataset(source)
        summary.as_text(dataset)
        summary.draw_samples(dataset, output)
    elif feature.command == "predict":
        relation_rcnn.predict(source, output=output, **feature.keywords)
    else:
        call = relation_rcnn.evaluate if feature.command == "eval" else relation_rcnn.upgrade
        call(data=source, output=output, **feature.keywords)


def seconds(run: Callable[[Feature, Path, Path], None], feature: Feature, root: Path) -> str:
    with tempfile.TemporaryDirectory() as output:
        start = time.perf_counter()
        run(feature, root / feature.source, Path(output))
        return f"{time.perf_counter() - start:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", help=f"{', '.join(FEATURES)}; default: all")
    parser.add_argument("--data", type=Path, required=True, help="voc5")
    args = parser.parse_args()
    if unknown := set(args.features) - set(FEATURES):
        parser.error(f"no such feature: {', '.join(unknown)}")
    logging.getLogger("relation_rcnn").setLevel(logging.ERROR)
    # The calls do not pay for these imports.
    _ = (
        relation_rcnn.Detector(),
        relation_rcnn.predict,
        relation_rcnn.evaluate,
        relation_rcnn.upgrade,
    )
    importlib.import_module("matplotlib.pyplot")
    print(hardware())
    header("Seconds", *(f"{size}: {way}" for size in SIZES for way in ("command", "call")))
    with tempfile.TemporaryDirectory() as scratch:
        roots = [Path(scratch, name) for name in SIZES]
        for root, size in zip(roots, SIZES.values()):
            write_inputs(args.data, root, size)
        for name in args.features or FEATURES:
            runs = itertools.product(roots, (as_command, as_call))
            row(name, *(seconds(run, FEATURES[name], root) for root, run in runs))


if __name__ == "__main__":
    main()
