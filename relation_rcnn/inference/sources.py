"""What `predict` reads: files, folders, globs, videos and cameras."""

import glob
import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from ..data import IMAGE_SUFFIXES
from ..errors import InputError
from ..outputs.console import some_of
from ..outputs.containers import ends_inside_packet, is_cut_short, mp4_seconds
from ..outputs.destinations import LIST, written_before

logger = logging.getLogger(__name__)

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mkv", ".webm", ".avi", ".divx"),
    *(".mts", ".m2ts", ".m2t", ".ts", ".mpeg", ".mpg", ".m2v", ".vob", ".mxf", ".dv", ".dav"),
    *(".wmv", ".asf", ".flv", ".ogv", ".gif", ".mjpeg", ".mjpg", ".y4m"),
    *(".h264", ".264", ".h265", ".265", ".hevc"),
} - {*IMAGE_SUFFIXES}
MEDIA_SUFFIXES = {*IMAGE_SUFFIXES, *VIDEO_SUFFIXES}
MAX_GAP = 1000  # frames in a row that cannot be decoded, after which a video has ended
EMPTY_PACKET = 8  # bytes; a packet of no more than this only repeats the frame before it


@dataclass(frozen=True, slots=True)
class Source:
    path: Path
    name: Path  # where its picture goes under the output folder, unless that is taken
    camera: int | None = None

    @property
    def is_video(self) -> bool:
        return self.camera is not None or self.path.suffix.lower() in VIDEO_SUFFIXES


def find_sources(inputs: Sequence[str], output: Path, *, webcam: bool = False) -> list[Source]:
    """Expand folders and globs, and say what is passed over. A file named twice counts once."""
    search = _Search(output)
    sources: dict[object, Source] = {}
    for word in [*inputs, None] if webcam else inputs:
        if word is None or (word.isdecimal() and not os.path.exists(word)):
            camera = int(word or 0)
            sources[camera] = Source(Path(f"camera {camera}"), Path(f"camera{camera}.mp4"), camera)
            continue
        path = Path(word).expanduser()
        if path.is_dir():
            found = list(search.folder(path, Path()))
        elif path.is_file() or not glob.has_magic(word):
            found = [Source(path, Path(path.name))]
        else:
            found = [source for match in _matches(path) for source in search.match(match)]
        if not found:
            search.report()
            raise InputError(f"No image or video was found in {word}.")
        for source in found:
            sources.setdefault(source.path.absolute(), source)
    search.report()
    return list(sources.values())


def _matches(pattern: Path) -> list[Path]:
    """The paths that match a glob. The folders that it starts with are taken as they are named."""
    folder = next(filter(os.path.isdir, pattern.parents), Path())
    names = glob.glob(str(pattern.relative_to(folder)), root_dir=folder, recursive=True)
    return sorted(folder / name for name in names)


class _Search:
    """Finds images and videos, and keeps count of all else, by the reason that it is left out."""

    def __init__(self, output: Path) -> None:
        self._results = written_before(output)
        self._passed: dict[str, set[Path]] = defaultdict(set)

    def match(self, path: Path) -> Iterator[Source]:
        return self.folder(path, Path()) if path.is_dir() else self._file(path, Path(path.name))

    def folder(self, folder: Path, name: Path) -> Iterator[Source]:
        if folder.resolve() in map(Path.resolve, folder.parents[: len(name.parts)]):
            return  # a link back to a folder that is being searched
        try:
            paths = sorted(folder.iterdir())
        except OSError:
            yield Source(folder, name)  # reading it fails too, and is reported with the cause
            return
        for path in paths:
            if path.name.startswith((".", "__MACOSX")):
                if path.name != LIST:
                    self._passed["hidden"].add(path)
            elif path.is_dir() and path.resolve() in self._results:
                self._passed["results of an earlier run"].add(path)
            else:
                yield from (self.folder if path.is_dir() else self._file)(path, name / path.name)

    def report(self) -> None:
        for reason, paths in sorted(self._passed.items()):
            logger.warning("Passed over %d (%s): %s", len(paths), reason, some_of(sorted(paths)))

    def _file(self, path: Path, name: Path) -> Iterator[Source]:
        suffix = path.suffix.lower()
        if path.resolve() in self._results:
            self._passed["results of an earlier run"].add(path)
        elif suffix not in MEDIA_SUFFIXES:
            self._passed[f"{suffix} is not a type that is read" if suffix else "no suffix"].add(
                path
            )
        else:
            yield Source(path, name)


class Video:
    """The frames of a video file or a camera, each with its number."""

    def __init__(self, source: Source) -> None:
        self._path, self._is_file = source.path, source.camera is None
        if self._is_file and not source.path.is_file():
            raise InputError(f"{source.path} does not exist.")
        where = str(source.path.absolute()) if source.camera is None else source.camera
        self._capture = cv2.VideoCapture(where)
        if not self._capture.isOpened():
            cause = ": it is cut short" if self._is_file and is_cut_short(source.path) else ""
            raise InputError(f"Cannot open {source.path} as a video{cause}.")
        rate, count = (self._capture.get(p) for p in (cv2.CAP_PROP_FPS, cv2.CAP_PROP_FRAME_COUNT))
        self.rate = rate if 0 < rate < 1000 else 25.0
        self.length = int(count) if count > 0 else None
        self._read = self._lost = 0
        self._time = self._step = 0.0  # seconds: the latest frame's, and the most between two

    def __iter__(self) -> Iterator[tuple[int, np.ndarray]]:
        for gap, time, frame in _read_all(self._capture, MAX_GAP if self._is_file else 0):
            self._lost += gap
            self._read += 1
            self._time, self._step = max(self._time, time), max(self._step, time - self._time)
            yield self._read + self._lost - 1, frame

    def require_whole(self) -> None:
        """After the last frame, raise `InputError` if any could not be read."""
        if not self._read:
            raise InputError(f"{self._path} has no frame that can be read.")
        if not self._is_file:
            return
        short = self.length is None or self._read < self.length
        cut = ends_inside_packet(self._path) or (short and is_cut_short(self._path))
        if cut or self._lost or (short and self._lost_its_end()):
            count = f"{self._read} of {self.length}" if short and self.length else self._read
            fault = "cut short" if cut else "damaged"
            raise InputError(f"{self._path} is {fault}: read {count} frames.")

    def _lost_its_end(self) -> bool:
        """Whether the file holds frames that should show after the last one that was read."""
        if self.length and (seconds := mp4_seconds(self._path)):
            trimmed = seconds * self.rate < self.length - 0.5  # it may then start within a frame
            last = seconds - (2 if trimmed else 1) / self.rate
        else:
            stored = cv2.VideoCapture(str(self._path.absolute()))
            stored.set(cv2.CAP_PROP_FORMAT, -1)  # packets, which are not decoded
            times = [time for _, time, data in _read_all(stored) if data.size > EMPTY_PACKET]
            last = max(times) if len(times) > self._read else 0
        # An interlaced frame's second field comes half a step after it.
        return last - self._time > 0.75 * (self._step or 1 / self.rate)


def _read_all(
    capture: cv2.VideoCapture, max_gap: int = MAX_GAP
) -> Iterator[tuple[int, float, np.ndarray]]:
    """For each frame: how many were lost just before it, its time in seconds, and the frame."""
    gap = 0  # OpenCV answers a damaged frame as it does the end, but can read on after it
    try:
        while gap <= max_gap:
            ok, frame = capture.read()
            if ok:
                yield gap, capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, frame
            gap = 0 if ok else gap + 1
    finally:
        capture.release()
