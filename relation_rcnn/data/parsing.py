"""Text and values as label files spell them. Callers add the file's name to an error."""

import json
import math
import mmap
import os
import re
import reprlib
import unicodedata
from typing import Any

from ..errors import InputError
from .limits import MAX_LABEL_BYTES, enforce


def read_bytes(path: str, limit: int = MAX_LABEL_BYTES) -> bytes:
    try:
        enforce(os.path.getsize(path), limit, "bytes")
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror})") from None


def read_text(path: str, limit: int = MAX_LABEL_BYTES) -> str:
    try:
        return read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("not UTF-8 text; save it as UTF-8") from None


def read_lines(path: str, limit: int = MAX_LABEL_BYTES) -> list[tuple[int, str]]:
    """The stripped lines that hold something, each with its number."""
    lines = enumerate(map(str.strip, read_text(path, limit).splitlines()), 1)
    return [(index, line) for index, line in lines if line]


def read_json(path: str, limit: int) -> Any:
    data = read_bytes(path, limit)
    try:
        return json.loads(data)
    except UnicodeDecodeError:
        raise InputError("not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON ({error})") from None


def contains(path: str, pattern: bytes) -> bool:
    """Whether a file that may be large, empty or unreadable matches a regular expression."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return re.search(pattern, data) is not None
    except (OSError, ValueError):
        return False


def entries(document: dict[str, Any], key: str) -> list[dict[str, Any]]:
    found = document.get(key) or []
    if not isinstance(found, list) or not all(isinstance(entry, dict) for entry in found):
        raise InputError(f'"{key}" should be a list of objects')
    return found


def number(value: Any, what: str) -> float:
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        found = "missing" if value is None else reprlib.repr(value)
        raise InputError(f"{what} should be a number, but is {found}")
    return result


def numbers(values: Any, what: str) -> list[float]:
    if not isinstance(values, list):
        raise InputError(f"{what} should be a list of numbers, but is {reprlib.repr(values)}")
    what = f"each value of {what}"
    return [number(value, what) for value in values]


def integer(value: Any, what: str) -> int:
    result = number(value, what)
    if not result.is_integer():
        raise InputError(f"{what} should be a whole number, but is {result}")
    return int(result)


def flag(value: Any, what: str) -> bool:
    word = str(value).strip().lower()
    if word in ("", "none", "false", "no", "unspecified"):
        return False
    return word in ("true", "yes") or number(value, what) != 0


def stated_size(width: Any, height: Any) -> tuple[int, int] | None:
    """The image size that labels state. Tools that do not know it write 0 or nothing."""
    size = integer(width or 0, "width"), integer(height or 0, "height")
    return size if all(size) else None


def class_name(value: Any) -> str:
    """A name in one spelling, so that it matches across files saved on different systems."""
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise InputError(f"a class name should be text, but is {reprlib.repr(value)}")
    return unicodedata.normalize("NFC", " ".join(str(value).split()))
