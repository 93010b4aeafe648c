"""A task that only relations can solve: python -m benchmarks.odd_one_out

Each image has five discs. Four share a colour and are "common", and the fifth is "odd". The colours
are drawn anew for each image, so no disc alone says which it is.
"""

from pathlib import Path

import cv2
import numpy as np

from .splits import write_split

SIDE, CELLS, DISCS = 224, 4, 5
CLASSES = ["common", "odd"]


def write_dataset(root: Path, sizes: dict[str, int]) -> Path:
    """`sizes` gives each split's number of images."""
    rng = np.random.default_rng(0)
    for split, count in sizes.items():
        (root / split).mkdir(parents=True, exist_ok=True)
        records = []
        for index in range(count):
            image, labels = _discs(rng)
            path = root / split / f"{split}{index}.png"
            cv2.imwrite(str(path), image)
            records.append(
                {"file_name": path, "width": SIDE, "height": SIDE, "annotations": labels}
            )
        write_split(root, split, records, CLASSES)
    return root


def _discs(rng: np.random.Generator) -> tuple[np.ndarray, list[dict]]:
    image, labels = np.full((SIDE, SIDE, 3), 40, np.uint8), []
    hues = (rng.integers(180) + np.array([0, rng.integers(45, 136)])) % 180
    hsv = np.array([[[hue, 220, 230] for hue in hues]], np.uint8)
    colors = cv2.cvtColor(hsv, cv2.COLOR_HSV2BGR)[0].tolist()
    for number, cell in enumerate(rng.permutation(CELLS**2)[:DISCS]):
        centre = (np.array(divmod(cell, CELLS)) + 0.5) * SIDE / CELLS + rng.integers(-8, 9, 2)
        (x, y), radius, odd = centre.astype(int).tolist(), int(rng.integers(12, 18)), number == 0
        cv2.circle(image, (x, y), radius, colors[odd], -1, cv2.LINE_AA)
        box = [x - radius, y - radius, 2 * radius + 1, 2 * radius + 1]
        labels.append({"bbox": box, "category_id": int(odd), "iscrowd": 0})
    return image, labels
