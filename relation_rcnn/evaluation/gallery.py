"""The photos on the report's page, and where their boxes and names go on them."""

import base64
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace

import cv2
import numpy as np

from ..data import read_image
from ..outputs.panels import thumbnail
from .error_kinds import classify
from .matching import Matches

WHOLE_SIDE, CROP_SIDE = 800, 320  # the most pixels along a photo's longer side
JPEG = cv2.IMWRITE_JPEG_QUALITY, 75
MOST_BOXES = 500  # on one photo, errors first
LONGEST_TAG = 32  # characters
ZOOM = 2.0  # a crop's side, over that of its detection


@dataclass(frozen=True)
class Mark:
    """A box on a photo.

    Attributes:
        outcome: "hit", "false" or "miss"; or "label", for an object whatever became of it.
        name: its class.
        note: what is written after the name.
        box: XYWH.
        tag: the XYWH place of its text, if there is room for that.
    """

    outcome: str
    name: str
    note: str
    box: np.ndarray
    tag: tuple[float, float, float, float] | None = None

    @property
    def text(self) -> str:
        name = self.name if len(self.name) <= LONGEST_TAG else self.name[: LONGEST_TAG - 1] + "…"
        return f"{name} {self.note}".strip()


@dataclass(frozen=True)
class Photo:
    """A part of an image, with its marks in the pixels of the whole image.

    Attributes:
        jpeg: in base 64.
        view: the XYWH part that is shown.
        left_out: the marks that are not drawn, since there are too many.
        tallies: for each outcome, the count of each class.
    """

    jpeg: str
    view: tuple[int, int, int, int]
    marks: list[Mark]
    left_out: int
    tallies: dict[str, list[tuple[str, int]]]


def whole_image(kept: Matches, image: int) -> Photo:
    """An image with its misses, false boxes and hits."""
    classes = kept.split.classes
    here = replace(kept, detections=kept.detections[kept.detections["image"] == image])
    missed = kept.objects[here.missed & (kept.objects["image"] == image)]
    marks = [Mark("miss", classes[row["label"]], "missed", row["box"]) for row in missed]
    for row, kind, target in zip(here.detections, *classify(here)):
        note = f"{row['score']:.2f}"
        if kind == "class":
            note += f", labelled {classes[kept.objects[target]['label']][:LONGEST_TAG]}"
        elif kind != "hit":
            note += ", class and place" if kind == "both" else f", {kind}"
        marks.append(
            Mark("hit" if kind == "hit" else "false", classes[row["label"]], note, row["box"])
        )
    marks.sort(key=lambda mark: mark.outcome == "hit")
    pixels = read_image(kept.split.records[image]["file_name"])
    return _photo(pixels, (0, 0, pixels.shape[1], pixels.shape[0]), WHOLE_SIDE, marks, lines=38)


def around(kept: Matches, image: int, detection: Mark) -> Photo:
    """The surroundings of a detection, with the labels that are there."""
    pixels = read_image(kept.split.records[image]["file_name"])
    size = np.array(pixels.shape[1::-1])
    extent = np.minimum(max(round(ZOOM * detection.box[2:].max()), 64), size)
    start = (
        (detection.box[:2] + (detection.box[2:] - extent) / 2).clip(0, size - extent).astype(int)
    )
    labels = [
        Mark("label", kept.split.classes[row["label"]], "", box)
        for row in kept.objects[kept.objects["image"] == image]
        if ((box := row["box"])[:2] < start + extent).all() and (box[:2] + box[2:] > start).all()
    ]
    view = (*start.tolist(), *extent.tolist())
    return _photo(pixels, view, CROP_SIDE, [detection, *labels], lines=14)


def _photo(
    pixels: np.ndarray, view: tuple[int, int, int, int], side: int, marks: list[Mark], lines: int
) -> Photo:
    """`lines` of text would fill the photo's longer side."""
    left, top, width, height = view
    part = pixels[top : top + height, left : left + width]
    small, _ = thumbnail(part, min(side, max(width, height)))
    jpeg = base64.b64encode(cv2.imencode(".jpg", small, JPEG)[1].tobytes()).decode()
    tallies = {
        outcome: Counter(mark.name for mark in marks if mark.outcome == outcome).most_common()
        for outcome in ("miss", "false", "hit")
    }
    drawn = _with_tags(marks[:MOST_BOXES], view, max(width, height) / lines)
    return Photo(jpeg, view, drawn, len(marks) - len(drawn), tallies)


def _with_tags(marks: list[Mark], view: tuple[int, int, int, int], line: float) -> list[Mark]:
    """Put each text above, below or inside its box, where it hides no other and no small box."""
    left, top, width, height = view
    taken = np.array([mark.box for mark in marks if mark.box[3] < 2 * line]).reshape(-1, 4)
    result = []
    for mark in marks:
        x, y, _, tall = mark.box
        columns = sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in mark.text)
        size = np.array([(0.45 * columns + 0.4) * line, line])
        x = max(min(x, left + width - size[0]), left)
        for row in (y - line, y + tall, max(y, top), max(y, top) + line):
            start, end = np.array([x, row]), [x, row] + size - 1e-6
            hides = (start + 1e-6 < taken[:, :2] + taken[:, 2:]) & (end > taken[:, :2])
            if top <= row <= top + height - line and not hides.all(axis=1).any():
                mark = replace(mark, tag=(x, row, size[0], line))
                taken = np.vstack([taken, [*start, *size]])
                break
        result.append(mark)
    return result
