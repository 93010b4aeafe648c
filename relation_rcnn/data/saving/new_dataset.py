"""A new dataset's folder: its images, their names, and how it comes to be in its place."""

import logging
import os
import re
import secrets
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...outputs.writing import encode_image, naming, numbered
from ..dataset import Box
from ..formats.tree import fold
from ..images import is_plain
from ..parsing import class_name
from .label_files import WRITERS

logger = logging.getLogger(__name__)

# What a file system, a list of names, a URL or XML cannot hold, and a dot that would hide the file.
_UNSAFE = re.compile(r'[\\/:*?"<>|#\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]|^[.\s]|\s$')
_LOSSY = (".jpg", ".jpeg", ".jfif")


class NewDataset:
    """Builds a dataset in a hidden folder, which `finish` renames. It replaces nothing.

    Args:
        folder: where the dataset goes. One that holds anything is refused.
        format: a key of `WRITERS`.

    Attributes:
        images: how many it holds so far.
    """

    def __init__(self, folder: Path, format: str, classes: Sequence[str]) -> None:
        if format not in WRITERS:
            raise InputError(f"--save-labels is {format!r}; choose from {', '.join(WRITERS)}.")
        if _is_taken(folder):
            raise InputError(
                f"{folder} exists, and someone may have corrected its labels. "
                "Move it, or choose another --output."
            )
        self.folder, self.images = folder, 0
        self._format = format
        self._partial = folder.with_name(f".{secrets.token_hex(4)}.partial")
        names = list(dict.fromkeys(map(class_name, classes)))
        self._writer = WRITERS[format](self._partial, names)
        self._left_out: set[str] = set()

    def add(self, name: str, pixels: np.ndarray, boxes: list[Box], file: Path | None) -> None:
        """Add an image and its labels.

        Tools differ over EXIF rotation, deep pixels and rarer formats. So `file` is copied only if
        all of them show it alike, and otherwise the pixels that the boxes describe are saved.

        Args:
            name: the image's name with no suffix, which no other image may have.
            pixels: upright 8-bit BGR, (H, W, 3).
            file: where they were read from; None for a video's frame.
        """
        suffix = file.suffix.lower() if file else ".jpg"
        original = file if file and is_plain(file) else None
        suffix = suffix if original else ".jpg" if suffix in _LOSSY else ".png"
        path = self._partial / self._writer.IMAGES / (name + suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        boxes = [replace(box, name=class_name(box.name)) for box in boxes]
        try:
            with naming(path):
                path.write_bytes(original.read_bytes() if original else encode_image(path, pixels))
            self._writer.add(path, pixels.shape[1], pixels.shape[0], boxes)
        except BaseException:
            with suppress(OSError):  # an image with no labels would pass for background
                path.unlink()
            raise
        self.images += 1
        for field, title in (("segmentation", "masks"), ("keypoints", "keypoints")):
            if field not in self._writer.HOLDS and any(getattr(box, field) for box in boxes):
                self._left_out.add(title)

    def finish(self) -> None:
        """Give the dataset its name or, if that was taken meanwhile, NAME-2 and so on."""
        self._writer.finish()
        self.folder = next(path for path in numbered(self.folder) if not _is_taken(path))
        with suppress(FileNotFoundError):
            self.folder.rmdir()
        self._partial.rename(self.folder)
        logger.info("Wrote %d model-labelled images to %s", self.images, self.folder.absolute())
        if self._left_out:
            parts = " and ".join(sorted(self._left_out))
            logger.warning("The %s labels have no %s: coco keeps them.", self._format, parts)

    def discard(self) -> None:
        """Remove what `finish` has not kept."""
        shutil.rmtree(self._partial, ignore_errors=True)


def distinct_stems(paths: Sequence[Path], reserved: Sequence[str] = ()) -> list[str]:
    """A name for each file, for one flat folder. Files that share one get their folder's too.

    Args:
        reserved: the names that none may have, in lower case.
    """
    counts = Counter(fold(path.stem) for path in paths)
    taken = set(reserved)
    stems = []
    untried: dict[str, Iterator[Path]] = {}  # so that many files of one name take linear time
    for path in paths:
        shared = counts[fold(path.stem)] > 1
        wanted = f"{Path(os.path.abspath(path)).parent.name}_{path.stem}" if shared else path.stem
        names = untried.setdefault(wanted, numbered(Path(f"{_UNSAFE.sub('_', wanted)}.jpg")))
        stems.append(next(name.stem for name in names if fold(name.stem) not in taken))
        taken.add(fold(stems[-1]))
    return stems


def _is_taken(folder: Path) -> bool:
    is_empty = folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir())
    return os.path.lexists(folder) and not is_empty
