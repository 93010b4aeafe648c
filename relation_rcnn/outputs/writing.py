"""Writing files so that a crash leaves the old one or the new one, never half of one."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_image(path: Path, image: np.ndarray) -> None:
    """Write a BGR image in the format that the suffix names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix, image)[1].tobytes())  # imwrite needs ASCII paths


def write_json(path: Path, value: Any) -> None:
    """Write nested dictionaries of results. NaN, which JSON lacks, becomes null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(entry) for key, entry in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    with atomic_write(path) as file:
        file.write(json.dumps(finite(value), indent=2, ensure_ascii=False).encode() + b"\n")
