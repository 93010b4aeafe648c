"""What `predict` reads, and the name under which each result is written."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from ..data import IMAGE_SUFFIXES
from ..errors import InputError

VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".wmv"}
MEDIA_SUFFIXES = {*IMAGE_SUFFIXES, *VIDEO_SUFFIXES}


@dataclass(frozen=True, slots=True)
class Source:
    path: Path
    name: Path  # where its picture goes under the output folder, unless that is taken
    camera: int | None = None

    @property
    def is_video(self) -> bool:
        return self.camera is not None or self.path.suffix.lower() in VIDEO_SUFFIXES


def find_sources(inputs: Sequence[str], output: Path, *, webcam: bool = False) -> list[Source]:
    """Expand folders and globs. A file named twice counts once, and earlier results never do."""
    drawn = Destinations.drawn_before(output)
    sources: dict[object, Source] = {}
    for word in [*inputs, None] if webcam else inputs:
        if word is None or (word.isdecimal() and not os.path.exists(word)):
            camera = int(word or 0)
            sources[camera] = Source(Path(f"camera {camera}"), Path(f"camera{camera}.mp4"), camera)
            continue
        path = Path(word).expanduser()
        if path.is_file() or not (path.is_dir() or glob.has_magic(word)):
            found = [Source(path, Path(path.name))]
        else:
            matches = [path] if path.is_dir() else map(Path, glob.glob(str(path), recursive=True))
            media = (source for match in sorted(matches) for source in _media_in(match))
            found = [source for source in media if source.path.resolve() not in drawn]
        if not found:
            raise InputError(f"No image or video was found in {word}.")
        for source in found:
            sources.setdefault(source.path.absolute(), source)
    return list(sources.values())


def _media_in(path: Path) -> Iterator[Source]:
    root, files = (path, sorted(path.rglob("*"))) if path.is_dir() else (path.parent, [path])
    for file in files:
        name = file.relative_to(root)
        hidden = any(part.startswith((".", "__MACOSX")) for part in name.parts)
        if file.suffix.lower() in MEDIA_SUFFIXES and not hidden and not file.is_dir():
            yield Source(file, name)


class Video:
    """The frames of a video file or a camera."""

    def __init__(self, source: Source) -> None:
        self._path = source.path
        if source.camera is None and not source.path.is_file():
            raise InputError(f"{source.path} does not exist.")
        where = str(source.path.absolute()) if source.camera is None else source.camera
        self._capture = cv2.VideoCapture(where)
        if not self._capture.isOpened():
            raise InputError(f"Cannot open {source.path} as a video.")
        rate, count = (self._capture.get(p) for p in (cv2.CAP_PROP_FPS, cv2.CAP_PROP_FRAME_COUNT))
        self.rate = rate if 0 < rate < 1000 else 25.0
        self.length = int(count) if count > 0 else None

    def __iter__(self) -> Iterator[np.ndarray]:
        try:
            ok, frame = self._capture.read()
            if not ok:
                raise InputError(f"{self._path} has no frame that can be read.")
            while ok:
                yield frame
                ok, frame = self._capture.read()
        finally:
            self._capture.release()


class Destinations:
    """Hands out file names in one folder. Only a file that `predict` wrote is ever replaced."""

    LIST = ".drawn"

    def __init__(self, folder: Path, sources: Sequence[Source]) -> None:
        self.folder = folder
        self._replaceable = self.drawn_before(folder)
        self._taken = {_key(source.path) for source in sources}

    @classmethod
    def drawn_before(cls, folder: Path) -> set[Path]:
        listing = folder / cls.LIST
        names = listing.read_bytes().split(b"\0") if listing.is_file() else []
        return {(folder / os.fsdecode(name)).resolve() for name in names if name}

    def claim(self, name: Path) -> Path:
        path, copies = self.folder / name, 1
        while _key(path) in self._taken or (
            path.exists() and path.resolve() not in self._replaceable
        ):
            copies += 1
            path = self.folder / name.with_stem(f"{name.stem}-{copies}")
        self._taken.add(_key(path))
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.resolve() not in self._replaceable:
            with (self.folder / self.LIST).open("ab") as listing:
                listing.write(os.fsencode(path.relative_to(self.folder)) + b"\0")
        return path


def _key(path: Path) -> str:
    return str(path.resolve()).casefold()  # many file systems ignore case
