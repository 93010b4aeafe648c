"""Writing a video, and checking it, since OpenCV's writer reports no failure."""

import errno
import math
from pathlib import Path

import cv2
import numpy as np

from .containers import is_cut_short
from .writing import naming

CODECS = {".mp4": "mp4v", ".mkv": "mp4v", ".mov": "mp4v", ".avi": "MJPG"}
MAX_TICKS = 2**16 - 1  # in a second of MPEG-4


class VideoWriter:
    """Writes BGR frames (H, W, 3) of one size, with the codec that the path's suffix names."""

    def __init__(self, path: Path, rate: float) -> None:
        self._path, self._frames = path, 0
        # OpenCV takes 119.947 frames a second as 119,947 ticks in 1,000 seconds.
        self._rate = round(rate, int(math.log10(MAX_TICKS / rate)))
        self._writer = cv2.VideoWriter()

    def write(self, frame: np.ndarray) -> None:
        if not self._frames:
            codec = cv2.VideoWriter.fourcc(*CODECS[self._path.suffix.lower()])
            size = frame.shape[1::-1]
            if not self._writer.open(str(self._path.absolute()), codec, self._rate, size):
                self._fail(f"OpenCV cannot write a video of {size[0]} x {size[1]} pixels")
        self._writer.write(frame)
        self._frames += 1

    def finish(self) -> None:
        """Close the file. Raises `OSError` unless it holds every frame."""
        self._writer.release()
        capture = cv2.VideoCapture(str(self._path.absolute()))
        capture.set(cv2.CAP_PROP_FORMAT, -1)  # the frames are counted, not decoded
        stored = sum(iter(capture.grab, False))
        capture.release()
        if stored < self._frames or is_cut_short(self._path):
            self._fail(f"OpenCV did not write all {self._frames} frames")

    def release(self) -> None:
        """Close the file with no check."""
        self._writer.release()

    def _fail(self, reason: str) -> None:
        with naming(self._path), self._path.open("ab") as file:
            file.write(bytes(2**20))  # if the disk is the cause, this raises the system's own error
        raise OSError(errno.EIO, reason, str(self._path))
