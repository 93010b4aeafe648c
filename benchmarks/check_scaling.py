"""Time and peak memory of `relation-rcnn check` on a small and a large generated dataset.

python -m benchmarks.check_scaling [--sizes 10000 100000] [--formats coco yolo voc]
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image

SIDE = 64
BOXES = [(index % 3, 4 * index, 3 * index, 16, 24) for index in range(7)]  # class, x, y, w, h
CLASSES = ["a", "b", "c"]
COMMAND = "import sys; from relation_rcnn.cli import main; sys.exit(main())"


def write_dataset(root: Path, count: int) -> None:
    """Write `count` images, each labelled in all three formats."""
    jpeg = io.BytesIO()
    Image.new("RGB", (SIDE, SIDE), "teal").save(jpeg, "JPEG")
    yolo = "".join(
        f"{c} {(x + w / 2) / SIDE} {(y + h / 2) / SIDE} {w / SIDE} {h / SIDE}\n"
        for c, x, y, w, h in BOXES
    )
    voc = "".join(
        f"<object><name>{CLASSES[c]}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
        f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
        for c, x, y, w, h in BOXES
    )
    for folder, suffix, content in (
        ("images", "jpg", jpeg.getvalue()),
        ("labels", "txt", yolo.encode()),
        ("annotations", "xml", f"<annotation>{voc}</annotation>".encode()),
    ):
        (root / folder).mkdir()
        for index in range(count):
            (root / folder / f"{index}.{suffix}").write_bytes(content)
    (root / "classes.txt").write_text("\n".join(CLASSES))
    # Written piece by piece: a child's peak memory would count whatever this process has held.
    with open(root / "train.json", "w") as file:
        categories = [{"id": index, "name": name} for index, name in enumerate(CLASSES)]
        file.write(f'{{"categories": {json.dumps(categories)}, "images": [')
        for index in range(count):
            image = {"id": index, "file_name": f"{index}.jpg", "width": SIDE, "height": SIDE}
            file.write(("," if index else "") + json.dumps(image))
        file.write('], "annotations": [')
        for index in range(count):
            boxes = [{"image_id": index, "category_id": c, "bbox": box} for c, *box in BOXES]
            file.write(("," if index else "") + json.dumps(boxes)[1:-1])
        file.write("]}")


def measure(root: Path, format: str) -> tuple[float, float]:
    """The seconds and the peak megabytes of one run, start-up included."""
    arguments = ["check", "--data", str(root), "--format", format, "--output", str(root / "out")]
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-c", COMMAND, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"the check failed on {format}")
    unit = 1 if sys.platform == "darwin" else 1024
    return time.perf_counter() - start, usage.ru_maxrss * unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs=2, default=[10_000, 100_000])
    parser.add_argument("--formats", nargs="+", default=["coco", "yolo", "voc"])
    args = parser.parse_args()
    results: dict[str, list[tuple[float, float]]] = {format: [] for format in args.formats}
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as folder:
            write_dataset(Path(folder), size)
            for format, runs in results.items():
                runs.append(measure(Path(folder), format))
    small, large = args.sizes
    print(f"| Format | {small:,} images | {large:,} images | Time ratio | Memory ratio |")
    print("|---|---|---|---|---|")
    for format, runs in results.items():
        cells = [f"{seconds:.1f} s, {megabytes:.0f} MB" for seconds, megabytes in runs]
        ratios = [f"{after / before:.1f}" for before, after in zip(*runs)]
        print(f"| {' | '.join([format, *cells, *ratios])} |")


if __name__ == "__main__":
    main()
