"""Draws labelled boxes on an image."""

import colorsys
from collections.abc import Sequence
from functools import lru_cache
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from .free_space import FreeSpace

Color = tuple[int, int, int]

MIN_FONT_SIZE = 10
MAX_LABELS = 2000  # in one picture, as each is checked against every box


def _matplotlibs_font() -> str:
    """Importing Matplotlib takes as long as detecting does, so its usual folder is tried first."""
    name, package = "fonts/ttf/DejaVuSans.ttf", find_spec("matplotlib")
    usual = Path(package.origin).parent / "mpl-data" / name if package and package.origin else None
    if usual and usual.is_file():
        return str(usual)
    import matplotlib

    return str(Path(matplotlib.get_data_path(), name))


DEFAULT_FONT = _matplotlibs_font()


def class_color(class_id: int) -> Color:
    """A class's BGR colour. Steps of the golden ratio keep neighbouring ids far apart in hue."""
    hue = (0.08 + class_id * 0.618034) % 1
    red, green, blue = colorsys.hsv_to_rgb(hue, (0.85, 0.65, 0.95)[class_id % 3], 1.0)
    return round(255 * blue), round(255 * green), round(255 * red)


def draw_boxes(
    image_bgr: np.ndarray, boxes_xyxy: ArrayLike, labels: Sequence[str], class_ids: ArrayLike
) -> np.ndarray:
    """A copy of the image (H, W, 3) with the boxes (N, 4) on it, as `draw_boxes_on` draws."""
    canvas = np.array(image_bgr, order="C")
    draw_boxes_on(canvas, boxes_xyxy, labels, class_ids)
    return canvas


def draw_boxes_on(
    canvas: np.ndarray, boxes_xyxy: ArrayLike, labels: Sequence[str], class_ids: ArrayLike
) -> None:
    """Draw in place. Lines and letters are sized by their box, so that small objects stay in view.

    Earlier labels get the better places. One that would hide an object or another label wherever
    it went is left out, and its box's colour then tells the class.
    """
    height, width = canvas.shape[:2]
    scale = (height * width) ** 0.5
    corners = np.nan_to_num(np.asarray(boxes_xyxy, dtype=float)).reshape(-1, 4)
    boxes = corners.clip(0, [width - 1, height - 1] * 2).round().astype(int)
    sides = np.sqrt(abs(boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
    lines = np.minimum(sides / 24, scale / 320).round().clip(min=1).astype(int).tolist()
    sizes = np.minimum(sides / 4, scale / 48).round().clip(min=MIN_FONT_SIZE).astype(int).tolist()
    colors = [class_color(int(class_id)) for class_id in np.asarray(class_ids)]
    items = list(zip(boxes.tolist(), labels, colors, lines, sizes, strict=True))
    for (left, top, right, bottom), _, color, line, _ in reversed(items):
        cv2.rectangle(canvas, (left, top), (right, bottom), color, line)
    space = FreeSpace(boxes, width, height)
    for box, label, color, line, size in islice((item for item in items if item[1]), MAX_LABELS):
        for smaller in dict.fromkeys([size, max(2 * size // 3, MIN_FONT_SIZE)]):
            tag = _tag(label, color, smaller)[:height, :width]
            if place := space.take(box, tag.shape[1], tag.shape[0], line // 2):
                canvas[place] = tag
                break


def font_for(text: str) -> str | None:
    """The file of DEFAULT_FONT or, for characters that it lacks (as Chinese), of a system font.

    None if no font has them all.
    """
    return _font_file(frozenset(char for char in text if not char.isascii()))


@lru_cache(maxsize=1024)
def _font_file(characters: frozenset[str]) -> str | None:
    if not characters or _covers(DEFAULT_FONT, characters):
        return DEFAULT_FONT
    from matplotlib.font_manager import findSystemFonts  # slow to import

    fonts = (path for path in sorted(findSystemFonts()) if _covers(path, characters))
    return next(fonts, None)


def _covers(path: str, characters: frozenset[str]) -> bool:
    from matplotlib.ft2font import FT2Font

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
    font = _font(font_for(text) or DEFAULT_FONT, size)
    margin = max(2, size // 5)
    tag = Image.new(
        "RGB", (round(font.getlength(text)) + 2 * margin, sum(font.getmetrics())), color
    )
    bright = np.dot(color, (0.114, 0.587, 0.299)) > 135
    ImageDraw.Draw(tag).text((margin, 0), text, "black" if bright else "white", font)
    return np.asarray(tag)
