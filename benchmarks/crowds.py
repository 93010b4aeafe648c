"""A generated dataset of overlapping discs, as crowded as asked."""

from pathlib import Path

import cv2
import numpy as np

from .splits import write_split

SIDE = 640


def write_dataset(root: Path, sizes: dict[str, int], objects: tuple[int, int] = (100, 500)) -> Path:
    """`sizes` gives each split's number of images, and `objects` the range of discs in one."""
    rng = np.random.default_rng(0)
    for split, count in sizes.items():
        (root / split).mkdir(parents=True, exist_ok=True)
        records = []
        for index in range(count):
            image, boxes = _scene(rng, int(rng.integers(*objects, endpoint=True)))
            path = root / split / f"{split}{index}.jpg"
            cv2.imwrite(str(path), image)
            labels = [{"bbox": box, "category_id": 0, "iscrowd": 0} for box in boxes]
            records.append(
                {"file_name": path, "width": SIDE, "height": SIDE, "annotations": labels}
            )
        write_split(root, split, records, ["disc"])
    return root


def _scene(rng: np.random.Generator, count: int) -> tuple[np.ndarray, list[list[int]]]:
    """Later discs cover earlier ones, but never a centre. A box is the whole disc's."""
    image = np.full((SIDE, SIDE, 3), rng.integers(20, 90, 3), np.uint8)
    centres = np.empty((0, 2))
    boxes: list[list[int]] = []
    while len(boxes) < count:
        a, b = rng.integers(12, 24, 2).tolist()
        x, y = rng.integers(24, SIDE - 24, 2).tolist()
        if ((((centres - (x, y)) / (a, b)) ** 2).sum(axis=1) < 1).any():
            continue
        color = rng.integers(90, 256, 3)
        for shade, thickness in ((color, -1), (color // 3, 1)):
            cv2.ellipse(image, (x, y), (a, b), 0, 0, 360, shade.tolist(), thickness, cv2.LINE_AA)
        centres = np.vstack([centres, (x, y)])
        boxes.append([x - a, y - b, 2 * a + 1, 2 * b + 1])
    return (image + rng.normal(0, 8, image.shape)).clip(0, 255).astype(np.uint8), boxes
