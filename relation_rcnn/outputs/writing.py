"""Writing files so that a crash leaves the old one or the new one, never half of one."""

import itertools
import json
import math
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np

from ..errors import InputError


@contextmanager
def naming(path: str | Path) -> Iterator[None]:
    """Give this file's name to the system's errors that name none, such as a full disk.

    They are also found behind the error that a library raises in their place, as `torch.save` does.
    """
    outer = sys.exc_info()[1]
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while isinstance(cause, RuntimeError) and cause.__context__ is not outer:
            cause = cause.__context__
        if isinstance(cause, OSError) and cause.errno and cause.filename is None:
            raise OSError(cause.errno, cause.strerror, str(path)) from error
        raise


@contextmanager
def partial_file(path: Path) -> Iterator[Path]:
    """A hidden path beside `path`, with its suffix, that is removed after. Errors name `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{secrets.token_hex(4)}.partial{path.suffix}")
    try:
        with naming(partial):
            yield partial
    except OSError as error:
        if error.filename == str(partial):
            error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is whole."""
    with partial_file(path) as partial:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def numbered(path: Path) -> Iterator[Path]:
    """The path, and then NAME-2, NAME-3 and so on."""
    yield path
    yield from (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))


def encode_image(path: Path, image: np.ndarray) -> bytes:
    """A BGR image in the format that the suffix names. OpenCV's `imwrite` needs ASCII paths."""
    encoded, content = cv2.imencode(path.suffix, image)
    if not encoded:
        height, width = image.shape[:2]
        raise InputError(f"{path}: its format cannot hold {width} x {height} pixels.")
    return content.tobytes()


def write_image(path: Path, image: np.ndarray) -> None:
    """Write a BGR image in the format that the suffix names."""
    with atomic_write(path) as file:
        file.write(encode_image(path, image))


def write_json(path: Path, value: Any) -> None:
    """Write nested dictionaries of results. NaN, which JSON lacks, becomes null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(entry) for key, entry in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    with atomic_write(path) as file:
        text = json.dumps(finite(value), indent=2, ensure_ascii=False) + "\n"
        file.write(text.encode(errors="backslashreplace"))  # a file's name may not be UTF-8
