"""Reads images, upright and in 8-bit BGR, and checks them without decoding where it can."""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image

from ..errors import InputError
from .limits import MAX_PIXELS

IMAGE_SUFFIXES = tuple(
    f".{name}"
    for name in ("jpg", "jpeg", "jfif", "png", "bmp", "tif", "tiff", "webp", "ppm", "pgm")
)
# Pillow goes by content, not by suffix, and would hand PostScript to an interpreter.
_DECODERS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF")
_UPRIGHT: dict[int, Callable[[np.ndarray], np.ndarray]] = {
    2: lambda pixels: cv2.flip(pixels, 1),
    3: lambda pixels: cv2.flip(pixels, -1),
    4: lambda pixels: cv2.flip(pixels, 0),
    5: cv2.transpose,
    6: lambda pixels: cv2.rotate(pixels, cv2.ROTATE_90_CLOCKWISE),
    7: lambda pixels: cv2.flip(cv2.transpose(pixels), -1),
    8: lambda pixels: cv2.rotate(pixels, cv2.ROTATE_90_COUNTERCLOCKWISE),
}


class ImageError(InputError):
    """An image that cannot be used."""

    def __init__(self, path: str, kind: str, detail: str) -> None:
        super().__init__(path, kind, detail)  # all in args, so that it survives pickling
        self.kind, self.detail = kind, detail

    def __str__(self) -> str:
        return ": ".join(part for part in self.args if part)


def read_image(path: str | os.PathLike[str]) -> np.ndarray:
    """Read an image as H x W x 3 uint8 BGR, turned as its EXIF data says. Alpha is dropped."""
    try:
        with _open(path) as (file, image):
            orientation = _orientation(image)
            pixels = _decode(file, image)
    except ImageError as error:
        # A plain InputError, which PyTorch's loader can rebuild from its message alone.
        raise InputError(str(error)) from None
    return _UPRIGHT[orientation](pixels) if orientation in _UPRIGHT else pixels


def probe_image(path: str) -> tuple[int, int, bool]:
    """Check that an image is whole; return its upright width and height, and if EXIF swaps them."""
    with _open(path) as (file, image):
        swapped = _orientation(image) in (5, 6, 7, 8)
        if image.format == "PNG":
            image.verify()
        elif not _is_whole_jpeg(file, image):
            image.load()
        width, height = image.size
    return (height, width, True) if swapped else (width, height, False)


@contextmanager
def _open(path: str | os.PathLike[str]) -> Iterator[tuple[BinaryIO, Image.Image]]:
    """Read the header. Any failure, here or in the caller's block, becomes an `ImageError`."""
    path = os.fspath(path)
    try:
        with open(path, "rb") as file, Image.open(file, formats=_DECODERS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield file, image
    except FileNotFoundError:
        raise ImageError(path, "missing image", "") from None
    except Image.DecompressionBombError:
        detail = f"above the limit of {MAX_PIXELS:,} pixels"
        raise ImageError(path, "image too large", detail) from None
    except Image.UnidentifiedImageError:
        detail = "not a JPEG, PNG, BMP, TIFF, WebP or PPM file"
        raise ImageError(path, "corrupt image", detail) from None
    except (PermissionError, IsADirectoryError) as error:
        raise ImageError(path, "unreadable image", str(error.strerror)) from None
    except (OSError, SyntaxError, ValueError, EOFError, IndexError, struct.error) as error:
        raise ImageError(path, "corrupt image", str(error)) from None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these as it loads them
        return 1
    try:  # the base method, because PNG's own decodes the whole image
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # viewers, too, ignore broken EXIF data
        return 1


def _is_whole_jpeg(file: BinaryIO, image: Image.Image) -> bool:
    if image.format not in ("JPEG", "MPO"):
        return False
    file.seek(-2, os.SEEK_END)
    return file.read(2) == b"\xff\xd9"


def _decode(file: BinaryIO, image: Image.Image) -> np.ndarray:
    # OpenCV is faster, but it pads a truncated JPEG with grey where Pillow refuses it.
    if image.mode in ("RGB", "L") and _is_whole_jpeg(file, image):
        file.seek(0)
        data = np.frombuffer(file.read(), np.uint8)
        pixels = cv2.imdecode(data, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
        if pixels is not None:
            return pixels
    if image.mode.startswith("I"):  # 16-bit grey, which convert() would clip to white
        grey = (np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8)
        return cv2.cvtColor(grey, cv2.COLOR_GRAY2BGR)
    if image.mode == "P":  # Pillow warns when it takes a transparent palette straight to RGB
        image = image.convert("RGBA")
    return cv2.cvtColor(np.asarray(image.convert("RGB")), cv2.COLOR_RGB2BGR)
