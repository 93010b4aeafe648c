"""Large images made of a dataset's photos, each at its own size."""

from typing import Any

import numpy as np

from relation_rcnn.data import read_image

Record = dict[str, Any]


def some_photos(records: list[Record], count: int | None) -> list[Record]:
    """This many of the records, or all, in a random order that is the same in every run."""
    return [records[index] for index in np.random.default_rng(0).permutation(len(records))[:count]]


def mosaics(
    records: list[Record], width: int = 4000, height: int = 3000
) -> list[tuple[np.ndarray, Record]]:
    """Each mosaic with its record. Every photo is in one of them, whole.

    Photos of like height touch in rows. Each row starts at a random place, so that no grid of
    tiles lines up with their borders.
    """
    rng = np.random.default_rng(0)
    rows: list[list[Record]] = [[]]
    for record in sorted(records, key=lambda record: record["height"]):
        if sum(photo["width"] for photo in [*rows[-1], record]) > width:
            rows.append([])
        rows[-1].append(record)
    made: list[tuple[np.ndarray, Record]] = []
    top = height
    for row in (rows[index] for index in rng.permutation(len(rows))):
        if top + row[-1]["height"] > height:
            made.append((np.full((height, width, 3), 114, np.uint8), {"annotations": []}))
            top = 0
        image, whole = made[-1]
        left = int(rng.integers(width - sum(photo["width"] for photo in row), endpoint=True))
        for photo in row:
            pixels = read_image(photo["file_name"])
            image[top : top + photo["height"], left : left + photo["width"]] = pixels
            for box in photo["annotations"]:
                moved = np.add(box["bbox"], [left, top, 0, 0]).tolist()
                whole["annotations"].append(box | {"bbox": moved})
            left += photo["width"]
        top += row[-1]["height"]
    return made
