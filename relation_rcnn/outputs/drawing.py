"""Draws labelled boxes on an image."""

import colorsys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from matplotlib.ft2font import FT2Font
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

Color = tuple[int, int, int]


def class_color(class_id: int) -> Color:
    """A class's BGR colour. Steps of the golden ratio keep neighbouring ids far apart in hue."""
    hue = (0.08 + class_id * 0.618034) % 1
    red, green, blue = colorsys.hsv_to_rgb(hue, (0.85, 0.65, 0.95)[class_id % 3], 1.0)
    return round(255 * blue), round(255 * green), round(255 * red)


def draw_boxes(
    image_bgr: np.ndarray, boxes_xyxy: ArrayLike, labels: Sequence[str], class_ids: ArrayLike
) -> np.ndarray:
    """Return a copy of the image with the boxes on it. Earlier labels get the better places."""
    canvas = np.array(image_bgr, order="C")
    height, width = canvas.shape[:2]
    scale = (height * width) ** 0.5
    thickness, font_size = max(1, round(scale / 320)), max(10, round(scale / 48))
    corners = np.nan_to_num(np.asarray(boxes_xyxy, dtype=float)).reshape(-1, 4)
    boxes = corners.clip(0, [width - 1, height - 1] * 2).round().astype(int).tolist()
    colors = [class_color(int(class_id)) for class_id in np.asarray(class_ids)]
    items = list(zip(boxes, labels, colors, strict=True))
    for (left, top, right, bottom), _, color in reversed(items):
        cv2.rectangle(canvas, (left, top), (right, bottom), color, thickness)
    taken = np.zeros((height, width), bool)
    for (left, top, _, bottom), label, color in items:
        if label:
            tag = _tag(label, color, font_size)[:height, :width]
            rows, columns = tag.shape[:2]
            x = max(0, min(left - thickness // 2, width - columns))
            # Above the box, or else the first of a few lines inside it that no label has.
            lines = np.arange(top - rows, np.clip(bottom, top, top + 3 * rows) + 1, rows)
            places = [np.s_[y : y + rows, x : x + columns] for y in lines.clip(0, height - rows)]
            place = next((place for place in places if not taken[place].any()), places[0])
            np.copyto(canvas[place], tag, where=~taken[place][..., None])
            taken[place] = True
    return canvas


@lru_cache(maxsize=1024)
def _font_file(characters: frozenset[str]) -> str:
    """DejaVu Sans or, for characters that it lacks (as Chinese), a system font that has them."""
    default = str(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"))
    if not characters or _covers(default, characters):
        return default
    from matplotlib.font_manager import findSystemFonts  # slow to import

    fonts = (path for path in sorted(findSystemFonts()) if _covers(path, characters))
    return next(fonts, default)


def _covers(path: str, characters: frozenset[str]) -> bool:
    try:
        font = FT2Font(path)
    except (OSError, RuntimeError):
        return False
    return font.scalable and all(font.get_char_index(ord(char)) for char in characters)


@lru_cache(maxsize=16)
def _font(path: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size)


@lru_cache(maxsize=512)
def _tag(text: str, color: Color, size: int) -> np.ndarray:
    """A label as BGR pixels: black or white text, whichever shows better on `color`."""
    font = _font(_font_file(frozenset(char for char in text if not char.isascii())), size)
    margin = max(2, size // 5)
    tag = Image.new(
        "RGB", (round(font.getlength(text)) + 2 * margin, sum(font.getmetrics())), color
    )
    bright = np.dot(color, (0.114, 0.587, 0.299)) > 135
    ImageDraw.Draw(tag).text((margin, 0), text, "black" if bright else "white", font)
    return np.asarray(tag)
