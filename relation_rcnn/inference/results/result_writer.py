"""Detecting in each source, and writing its records, pictures and labels, an image at a time."""

import errno
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import cv2
import numpy as np

from ...errors import InputError
from ...outputs.console import progress, some_of
from ...outputs.destinations import Destinations
from ...outputs.detections import DetectionArrays, coco_results, draw_detections
from ...outputs.video_writing import CODECS, VideoWriter
from ...outputs.writing import encode_image, naming
from ..read_ahead import ahead
from ..sources import Source, Video
from ..streaming import BaseDetector

if TYPE_CHECKING:
    from .pictures import Pictures
    from .pre_labels import PreLabels

logger = logging.getLogger(__name__)

WRITABLE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"}
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class ResultWriter:
    """Runs a detector on the sources of one `predict` run. One that fails does not stop the rest.

    Args:
        wanted: tells which of an image's detections to keep.
        pictures: plans those for --compare and --show-relations, if they are asked for.
        records: the open detections.json.
    """

    def __init__(
        self,
        detector: BaseDetector[Any],
        wanted: Callable[[DetectionArrays], np.ndarray],
        pictures: "Pictures | None",
        destinations: Destinations,
        records: IO[bytes],
        labels: "PreLabels | None",
    ) -> None:
        self.detector = detector
        self.wanted = wanted
        self.pictures = pictures
        self.destinations = destinations
        self.records = records
        self.labels = labels
        self.frames = self.detections = 0
        self.best_score = 0.0
        self.failed: set[Source] = set()
        self.limited: dict[str, set[Path]] = defaultdict(set)

    def all_of(self, sources: list[Source]) -> BaseException | None:
        """Returns what stopped the run early, if anything did. The records are whole even then."""
        stop = None
        self.records.write(b"[")
        try:
            self._images([source for source in sources if not source.is_video])
            for source in sources:
                if source.is_video:
                    with self._alone(source):
                        self._video(source)
        except (Exception, KeyboardInterrupt) as error:
            if self._broke_the_records(error):
                raise
            stop = error
        self.records.write(b"\n]\n")
        return stop

    def report(self) -> None:
        if not self.frames:
            return
        files = self.destinations
        logger.info(
            "Images and frames: %d. Detections: %d. Wrote the pictures and %s to %s",
            *(self.frames, self.detections, files.last.name, files.folder.absolute()),
        )
        if files.renamed:
            logger.info("Results that got a number, as their name was taken: %d.", files.renamed)
        files.earlier.report()
        for limit, paths in self.limited.items():
            logger.warning("Objects may be missing in %s, at %s.", some_of(sorted(paths)), limit)
        if self.best_score and not self.detections:
            logger.info("The best score was %.2f: see --confidence-threshold.", self.best_score)

    def _images(self, sources: list[Source]) -> None:
        def plans() -> Iterator[tuple[Source, Path, Callable[[], np.ndarray]]]:
            stream = self.detector.detect_each(sources, lambda s: s.path, self._fail)
            for source, image, found in progress(stream, total=len(sources), unit="image"):
                found = self._record(found, source)
                if self.labels:
                    with self._alone(source):
                        self.labels.label(source, image, found)
                name = source.name
                if name.suffix.lower() not in WRITABLE_SUFFIXES:
                    name = name.with_suffix(".jpg")
                pictures = {}
                with self._alone(source):
                    pictures = self._plan(image, found)
                for tag, draw in pictures.items():
                    yield source, name.with_stem(name.stem + tag), draw

        def drawn(plan: Any) -> tuple[Source, Path, bytes] | None:
            source, name, draw = plan
            with self._alone(source):
                return source, name, encode_image(name, draw())
            return None

        depth = 1 if self.detector.tile else 4  # images that are tiled are large
        for source, name, content in filter(None, ahead(drawn, plans(), depth)) if sources else ():
            with self._alone(source), self.destinations.writing(name) as path:
                path.write_bytes(content)

    def _video(self, source: Source) -> None:
        name = source.name
        if name.suffix.lower() not in CODECS:
            name = name.with_suffix(".mp4")
        video = Video(source)
        writers: dict[str, VideoWriter] = {}
        stop = None
        with ExitStack() as files:
            try:
                stream = self.detector.detect_each(video, lambda frame: frame[1])
                for (index, _), image, found in progress(stream, total=video.length, unit="frame"):
                    found = self._record(found, source, frame=index)
                    if self.labels:
                        self.labels.label(source, image, found, index)
                    for tag, draw in self._plan(image, found, fixed_size=True).items():
                        picture = draw()
                        if tag not in writers:
                            writing = self.destinations.writing(name.with_stem(name.stem + tag))
                            writers[tag] = VideoWriter(files.enter_context(writing), video.rate)
                            files.callback(writers[tag].release)
                        writers[tag].write(picture)
            except (InputError, KeyboardInterrupt) as error:  # the frames so far are kept
                stop = error
            for writer in writers.values():
                writer.finish()
        if stop:
            raise stop
        video.require_whole()

    def _plan(
        self, image: np.ndarray, found: DetectionArrays, *, fixed_size: bool = False
    ) -> dict[str, Callable[[], np.ndarray]]:
        """For each suffix of a file's name, a function that draws it and may run on any thread."""
        more = self.pictures.plan(image, found, fixed_size=fixed_size) if self.pictures else {}
        return {"": partial(draw_detections, image, found, self.detector.class_names), **more}

    @contextmanager
    def _alone(self, source: Source) -> Iterator[None]:
        """What goes wrong in the block fails this source, and the others go on."""
        try:
            yield
        except Exception as error:
            self._fail(source, error)

    def _fail(self, source: Source, error: Exception) -> None:
        """Report an error of one source. Any that is not that source's alone is raised again."""
        expected = isinstance(error, InputError | OSError | RuntimeError | MemoryError | cv2.error)
        no_room = isinstance(error, OSError) and error.errno in NO_ROOM
        if no_room or not expected or self._broke_the_records(error):
            raise error
        cause = str(error) or type(error).__name__
        logger.error(
            "Failed: %s", cause if str(source.path) in cause else f"{source.path}: {cause}"
        )
        self.failed.add(source)

    def _broke_the_records(self, error: BaseException) -> bool:
        return isinstance(error, OSError) and error.filename == self.records.name

    def _record(self, detected: Any, source: Source, **extra: int) -> DetectionArrays:
        found = self.detector.arrays(detected)
        self.best_score = max([self.best_score, *found.scores.tolist()])
        if limit := self.detector.limit_reached(detected):
            self.limited[limit].add(source.path)
        found = found[self.wanted(found)]
        for record in coco_results(found, self.frames):
            name = self.detector.class_names[record["category_id"]]
            record |= {"file_name": str(source.path), "class_name": name, **extra}
            separator = "," if self.detections else ""
            with naming(self.records.name):
                self.records.write(f"{separator}\n{json.dumps(record)}".encode())
            self.detections += 1
        self.frames += 1
        return found
