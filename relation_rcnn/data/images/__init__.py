"""Reads image files as the model sees them: upright, in 8-bit BGR."""

from .decoding import IMAGE_SUFFIXES, ImageError, is_plain, probe_image, read_image
from .depth import to_8_bit
from .given import ImageLike, to_bgr

__all__ = [
    "IMAGE_SUFFIXES",
    "ImageError",
    "ImageLike",
    "is_plain",
    "probe_image",
    "read_image",
    "to_8_bit",
    "to_bgr",
]
