"""The one rule that takes thermal, 12-bit, 16-bit and float pixels to the model's 8 bits."""

import cv2
import numpy as np

# The usual values of white, each with the share of its range that a picture must span to be taken
# as exposed for it. The share for 16 bits is just above what a 14-bit sensor can span.
_WHITES = {1: 0.5, 2**8: 0.5, 2**12: 0.5, 2**16: 0.25}
_OUTLIER_SHARE = 1e-4
_OBJECT_SHARE = 0.02  # of the pixels, at either end, that may lie far from the rest of a scene
_NO_DATA = -9999  # this and anything below it, as maps and depth images write it


def to_8_bit(pixels: np.ndarray) -> np.ndarray:
    """Take H x W or H x W x C pixels of any real type to uint8, in the same shape.

    8-bit pixels are returned as they are. A picture that fills much of the range from 0 to 1, or of
    8, 12 or 16 bits, is scaled by that range. Any other is stretched from its darkest value to its
    brightest, which hot and dead pixels do not set. A grey scene that a small, very hot or cold
    object would flatten keeps half of the levels. All channels share one scale, and NaN is black.
    """
    if pixels.dtype == np.uint8:
        return pixels
    with np.errstate(over="ignore"):
        values = np.array(pixels, np.float32, order="C")
        values[np.isnan(values)] = -np.inf
        colours = values[..., :3] if values.ndim == 3 else values
        smooth = cv2.medianBlur(colours, 3)
        low, high = _limits(colours, smooth)
        if scene := _flattened_scene(smooth, low, high):
            low, high = _extent(smooth)
            below, above = max(scene[0] - low, 0), max(high - scene[1], 0)
            start = 128 * below / (below + above)
            knots = [scene[0] - below, *scene, scene[1] + above]
            return np.interp(values, knots, [0, start, start + 127, 255]).astype(np.uint8)
        values -= low
        values *= 256 / (high - low)
    return values.clip(0, 255, out=values).astype(np.uint8)


def _flattened_scene(smooth: np.ndarray, low: float, high: float) -> tuple[float, float] | None:
    """The range of nearly all of a grey picture, if these limits leave it under 8 levels."""
    grey = np.atleast_3d(smooth)[..., :1]
    if smooth.ndim == 3 and (smooth != grey).any():
        return None
    darkest, brightest = _ends(_without_fill(grey[(grey >= low) & (grey <= high)]), _OBJECT_SHARE)
    span = brightest - darkest
    at_night = low == 0 and darkest < 2 * span  # a photo of lights, whose dark is meant to be dark
    if at_night or not 0 < 32 * span < high - low:
        return None
    return max(low, darkest - span / 4), min(high, brightest + span / 4)


def _limits(values: np.ndarray, smooth: np.ndarray) -> tuple[float, float]:
    """The values that become black and white."""
    low, high = _extent(smooth)
    if low == high:  # only specks and thin lines, which the median takes away
        low, high = _extent(values, outliers=0)
    for white, share in _WHITES.items():
        if 0 <= low <= high <= white and (low == high or high - low > share * white):
            return 0, white
    return (low, high) if low < high else (low, low + abs(low))


def _extent(values: np.ndarray, outliers: float = _OUTLIER_SHARE) -> tuple[float, float]:
    """The darkest and brightest of a picture, without a border or patch of fill values."""
    values = values[np.isfinite(values)]
    low, high = _ends(values, outliers)
    inner_low, inner_high = _ends(_without_fill(values), outliers)
    span = inner_high - inner_low
    if 0 < 16 * span < high - low:  # the margin keeps the picture apart from the fill
        return max(low, inner_low - span / 4), min(high, inner_high + span / 4)
    return low, high


def _without_fill(values: np.ndarray) -> np.ndarray:
    return values[(values > _NO_DATA) & (values != 0) & (values != 2**16 - 1)]


def _ends(values: np.ndarray, outliers: float) -> tuple[float, float]:
    if not values.size:
        return 0, 0
    skipped = int(outliers * values.size)
    places = [skipped, values.size - 1 - skipped]
    low, high = np.partition(values, places)[places].tolist()
    return low, high
