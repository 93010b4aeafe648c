"""Putting several BGR pictures together."""

import math

import cv2
import numpy as np


def title_bar(text: str, width: int, scale: float) -> np.ndarray:
    bar = np.zeros((round(36 * scale), width, 3), np.uint8)
    font = cv2.FONT_HERSHEY_DUPLEX, 0.8 * scale, (255, 255, 255), math.ceil(scale / 2)
    return cv2.putText(bar, text, (round(8 * scale), round(26 * scale)), *font, cv2.LINE_AA)


def thumbnail(image: np.ndarray, side: int) -> tuple[np.ndarray, float]:
    """The image with its longer side at `side`, and the scale."""
    scale = side / max(image.shape[:2])
    size = [max(round(length * scale), 1) for length in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA), scale


def grid(panels: list[np.ndarray], count: int | None = None) -> np.ndarray:
    """Pictures of one size, in a near-square grid with room for `count`."""
    count = count or len(panels)
    columns = math.ceil(math.sqrt(count))
    blanks = [np.zeros_like(panels[0])] * (columns * math.ceil(count / columns) - len(panels))
    cells = panels + blanks
    return np.vstack([np.hstack(cells[i : i + columns]) for i in range(0, len(cells), columns)])
