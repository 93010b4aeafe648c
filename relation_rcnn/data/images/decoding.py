"""Reads images, upright and in 8-bit BGR, and checks them without decoding where it can."""

import os
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin, features

from ...errors import InputError
from ..limits import MAX_PIXELS
from .depth import to_8_bit

IMAGE_SUFFIXES = tuple(
    f".{name}"
    for name in ("jpg", "jpeg", "jfif", "png", "bmp", "tif", "tiff", "webp", "avif", "ppm", "pgm")
)
# Pillow goes by content, not by suffix, and would hand PostScript to an interpreter.
_DECODERS: tuple[str, ...] = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM", "GIF")
if "avif" in features.modules and features.check_module("avif"):
    _DECODERS += ("AVIF",)
_DECODING_ERRORS = (
    *(OSError, SyntaxError, ValueError, TypeError, EOFError, IndexError, RuntimeError),
    *(struct.error, cv2.error),
)
_BAND_PIXELS = 2**21  # converted at once, since that takes several copies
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
    """Read an image as H x W x 3 uint8 BGR, turned as its EXIF data says.

    Alpha is dropped, and deeper pixels go through `to_8_bit`.
    """
    try:
        with _open(path) as (file, image):
            orientation = _orientation(image)
            pixels = _decode(file, image)
    except ImageError as error:
        # A plain InputError, which PyTorch's loader can rebuild from its message alone.
        raise InputError(str(error)) from None
    return _upright(pixels, orientation)


def from_pillow(image: Image.Image) -> np.ndarray:
    """A Pillow image in the form that `read_image` gives."""
    try:
        image.load()
        return _upright(_decode_with_pillow(image), _orientation(image))
    except (*_DECODING_ERRORS, AssertionError, AttributeError) as error:  # these two, if closed
        name = getattr(image, "filename", "") or "The Pillow image"
        raise InputError(f"{name} is damaged, empty or closed: {error}") from None


def is_plain(path: str | os.PathLike[str]) -> bool:
    """Whether every viewer shows the file as `read_image` does: an upright 8-bit JPEG or PNG."""
    jpeg = ".jpg", ".jpeg"
    with _open(path) as (_, image):
        suffixes = {"JPEG": jpeg, "MPO": jpeg, "PNG": (".png",)}.get(image.format or "", ())
        plain = image.mode in ("RGB", "L") and not _is_deep(image)
        upright = _orientation(image) not in _UPRIGHT
    return plain and upright and os.fspath(path).lower().endswith(suffixes)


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
        with open(path, "rb") as file, _identify(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield file, image
    except FileNotFoundError:
        raise ImageError(path, "missing image", "") from None
    except Image.DecompressionBombError:
        detail = f"above the limit of {MAX_PIXELS:,} pixels"
        raise ImageError(path, "image too large", detail) from None
    except Image.UnidentifiedImageError:
        detail = "not a whole JPEG, PNG, BMP, TIFF, WebP, AVIF or PPM file"
        raise ImageError(path, "corrupt image", detail) from None
    except NotImplementedError as error:
        raise ImageError(path, "unreadable image", str(error)) from None
    except (PermissionError, IsADirectoryError) as error:
        raise ImageError(path, "unreadable image", str(error.strerror)) from None
    except _DECODING_ERRORS as error:
        raise ImageError(path, "corrupt image", str(error)) from None


def _identify(file: BinaryIO) -> Image.Image:
    """OpenCV reads what Pillow cannot: colour float TIFF, and AVIF in builds such as conda's."""
    try:
        image = Image.open(file, formats=_DECODERS)
    except Image.UnidentifiedImageError:
        file.seek(0)
        start = file.read(4096)
        if start[:4] in TiffImagePlugin.PREFIXES:
            tags = TiffImagePlugin.ImageFileDirectory_v2(start[: 16 if start[2] == 43 else 8])
            file.seek(tags.next or 0)
            tags.load(file)
            _check_tiff(tags)
            pixels = _decode_with_opencv(file, cv2.IMREAD_UNCHANGED)
        elif start[4:11] == b"ftypavi":
            pixels = _decode_with_opencv(file, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
            pixels = None if pixels is None else _upright_avif(pixels, start)
        else:
            raise
        if pixels is None:
            raise
        return Image.fromarray(_as_bgr(pixels)[..., ::-1])
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        _check_tiff(image.tag_v2)
    return image


def _check_tiff(tags: TiffImagePlugin.ImageFileDirectory_v2) -> None:
    names = ExifTags.Base
    if tags.get(names.ImageWidth, 0) * tags.get(names.ImageLength, 0) > MAX_PIXELS:
        raise Image.DecompressionBombError
    bits = tags.get(names.BitsPerSample, ())
    if tags.get(names.PlanarConfiguration) == 2 and len(bits) > 1 and bits[0] > 8:
        # OpenCV would scramble the planes without a word.
        raise NotImplementedError("its colours are in separate planes; save them interleaved")


def _upright_avif(pixels: np.ndarray, header: bytes) -> np.ndarray:
    """AVIF states its quarter turns and its mirroring in two boxes that OpenCV does not apply."""
    if turn := re.search(rb"\0\0\0\x09irot([\0-\3])", header):
        pixels = np.rot90(pixels, turn[1][0])
    if mirror := re.search(rb"\0\0\0\x09imir([\0\1])", header):
        pixels = np.flip(pixels, mirror[1][0])
    return pixels


def _upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    return _UPRIGHT[orientation](pixels) if orientation in _UPRIGHT else pixels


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
        pixels = _decode_with_opencv(file, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION)
        if pixels is not None:
            return pixels
    if _is_deep(image):
        pixels = _decode_with_opencv(file, cv2.IMREAD_UNCHANGED)
        if pixels is not None:
            return _as_bgr(pixels)
    return _decode_with_pillow(image)


def _decode_with_pillow(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        return _as_bgr(np.asarray(image))
    image.load()
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    step = max(_BAND_PIXELS // image.width, 1)
    for top in range(0, image.height, step):
        band = image.crop((0, top, image.width, min(top + step, image.height)))
        if band.mode == "P":  # Pillow warns when it takes a transparent palette straight to RGB
            band = band.convert("RGBA")
        pixels[top : top + step] = cv2.cvtColor(np.asarray(band.convert("RGB")), cv2.COLOR_RGB2BGR)
    return pixels


def _is_deep(image: Image.Image) -> bool:
    """Whether Pillow would keep only the high byte of its colours, or may swap its bytes."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        bits = image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
        return image.mode in ("I", "F") or (image.mode in ("RGB", "RGBA") and 16 in bits)
    layouts = ("RGB;16B", "RGBA;16B", "LA;16B", ("RGB", 65535))
    return isinstance(image, ImageFile.ImageFile) and any(t[3] in layouts for t in image.tile)


def _decode_with_opencv(file: BinaryIO, flags: int) -> np.ndarray | None:
    file.seek(0)
    return cv2.imdecode(np.frombuffer(file.read(), np.uint8), flags)


def _as_bgr(pixels: np.ndarray) -> np.ndarray:
    """From grey or BGR, with or without alpha, at any depth."""
    if pixels.ndim == 3 and pixels.shape[2] >= 3:
        return np.ascontiguousarray(to_8_bit(pixels[..., :3]))
    return cv2.cvtColor(to_8_bit(np.atleast_3d(pixels)[..., 0]), cv2.COLOR_GRAY2BGR)
