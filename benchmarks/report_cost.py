"""The reports' time and size on large splits: python -m benchmarks.report_cost

The labels and detections are generated, and the images are links to the bundled photo. Detecting
is not timed. "Scoring" is Detectron2's COCO evaluator, which `eval` runs in any case.
"""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from detectron2.structures import Boxes, BoxMode, Instances

from relation_rcnn.checkpoints.settings import default_config
from relation_rcnn.data import read_image
from relation_rcnn.data.named_splits import Split
from relation_rcnn.evaluation.evaluator import Evaluator, score
from relation_rcnn.evaluation.reports import write_reports
from relation_rcnn.paths import SAMPLE_IMAGE

from .timing import hardware, header, now, row

# Images, classes, and each image's objects and detections.
SIZES = [(500, 80, 7, 100), (5000, 80, 7, 100), (5000, 1, 7, 100), (100, 1, 150, 300)]


def scenes(
    folder: Path, images: int, classes: int, objects: int, detections: int
) -> list[tuple[dict[str, Any], Instances]]:
    """Records with detections, which are their objects moved by a little or a lot."""
    rng, photo = np.random.default_rng(0), Path(shutil.copy(SAMPLE_IMAGE, folder))
    height, width = read_image(photo).shape[:2]
    result = []
    for image in range(images):
        sides = rng.uniform(0.1, 0.8, (objects, 2)) * (width, height) / objects**0.5
        start = rng.random((objects, 2)) * ((width, height) - sides)
        boxes, labels = np.hstack([start, start + sides]), rng.integers(classes, size=objects)
        file = folder / f"{image}.jpg"
        file.hardlink_to(photo)
        annotations = [
            {"bbox": box, "bbox_mode": BoxMode.XYWH_ABS, "category_id": label}
            for box, label in zip(np.hstack([start, sides]).tolist(), labels.tolist())
        ]
        record = {"file_name": str(file), "image_id": image, "height": height, "width": width}
        source = np.arange(detections) % objects
        noise = 0.15 + np.arange(detections) / objects / 2
        shift = rng.normal(size=(detections, 2)) * sides[source] * noise[:, None] / 2
        mixed_up = rng.random(detections) < noise / 2
        found = Instances(
            (height, width),
            pred_boxes=Boxes(torch.tensor(boxes[source] + np.tile(shift, 2))),
            scores=torch.tensor(0.05 + 0.95 * rng.random(detections) ** (40 * noise**2)),
            pred_classes=torch.tensor(
                np.where(mixed_up, rng.integers(classes, size=detections), labels[source])
            ),
        )
        result.append((record | {"annotations": annotations}, found))
    return result


def measure(folder: Path, images: int, classes: int, objects: int, detections: int) -> list[str]:
    pairs = scenes(folder, images, classes, objects, detections)
    names = [f"class {index}" for index in range(classes)]
    split = Split("generated/val", [record for record, _ in pairs], names, names)
    cfg = default_config()
    cfg.TEST.DETECTIONS_PER_IMAGE = detections
    evaluator = Evaluator(cfg, split, names)
    start = now()
    score(evaluator, pairs)
    scored = now()
    write_reports(folder, [evaluator])
    sizes = [(folder / name).stat().st_size / 1e6 for name in ("report.html", "report.json")]
    return [f"{value:.1f}" for value in (scored - start, now() - scored, *sizes)]


def main() -> None:
    print(hardware())
    inputs = "Images", "Classes", "Objects in each", "Detections in each"
    header(*inputs, "Scoring, s", "All reports, s", "report.html, MB", "report.json, MB")
    for size in SIZES:
        with TemporaryDirectory() as folder:
            row(*(f"{count:,}" for count in size), *measure(Path(folder), *size))


if __name__ == "__main__":
    main()
