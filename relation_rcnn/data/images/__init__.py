"""Reads image files as the model sees them: upright, in 8-bit BGR."""

from .decoding import IMAGE_SUFFIXES, ImageError, probe_image, read_image
from .depth import to_8_bit

__all__ = ["IMAGE_SUFFIXES", "ImageError", "probe_image", "read_image", "to_8_bit"]
