"""A whole `predict` run: drawn pictures and detections.json, in constant memory."""

import errno
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
import torch
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import Instances

from ..data import read_image
from ..errors import InputError
from ..outputs.console import progress, some_of
from ..outputs.destinations import Destinations
from ..outputs.video_writing import CODECS, VideoWriter
from ..outputs.writing import encode_image, naming
from .detector import Detector, ahead
from .pictures import Pictures
from .sources import MEDIA_SUFFIXES, Source, Video

logger = logging.getLogger(__name__)

WRITABLE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"}
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def predict(
    detector: Detector,
    sources: list[Source],
    output: Path,
    *,
    threshold: float = 0.5,
    classes: Sequence[str] = (),
    show_relations: bool = False,
    compare: bool = False,
) -> int:
    """Returns the number of sources that failed, wholly or in part."""
    if unknown := [name for name in classes if name not in detector.class_names]:
        known = ", ".join(detector.class_names)
        raise InputError(f"The model has no class {', '.join(unknown)}. It has: {known}.")
    if output.suffix.lower() in MEDIA_SUFFIXES and not output.is_dir():
        if len(sources) > 1:
            raise InputError(f"--output {output} is one file, but there are several inputs.")
        sources = [Source(sources[0].path, Path(output.name), sources[0].camera)]
        output = output.parent
    wanted = torch.tensor([not classes or name in classes for name in detector.class_names])

    def select(found: Instances) -> Instances:
        found = found.to("cpu")
        return found[(found.scores >= threshold) & wanted[found.pred_classes]]

    detector.backend.keep_all(threshold, detector.overridden)
    pictures = Pictures(detector, select, show_relations=show_relations, compare=compare)
    destinations = Destinations(output, [source.path for source in sources])
    with destinations.writing(Path("detections.json")) as records:
        with records.open("wb") as file:
            run = _Run(detector, pictures, destinations, file)
            stop = run.all_of(sources)
        if not run.frames:
            records.unlink()
    run.report()
    # Ctrl-C is the way to stop a camera.
    has_camera = any(source.camera is not None for source in sources)
    if stop and not (has_camera and isinstance(stop, KeyboardInterrupt)):
        raise stop
    return len(run.failed)


class _Run:
    def __init__(
        self, detector: Detector, pictures: Pictures, destinations: Destinations, records: IO[bytes]
    ) -> None:
        self.detector = detector
        self.pictures = pictures
        self.destinations = destinations
        self.records = records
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
            stream = self.detector.stream(sources, lambda s: read_image(s.path), self._fail)
            for source, image, found in progress(stream, total=len(sources), unit="image"):
                found = self._record(found, source)
                name = source.name
                if name.suffix.lower() not in WRITABLE_SUFFIXES:
                    name = name.with_suffix(".jpg")
                for tag, draw in self.pictures.plan(image, found).items():
                    yield source, name.with_stem(name.stem + tag), draw

        def drawn(plan: Any) -> tuple[Source, Path, bytes] | None:
            source, name, draw = plan
            with self._alone(source):
                return source, name, encode_image(name, draw())
            return None

        for source, name, content in filter(None, ahead(drawn, plans(), 4)) if sources else ():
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
                stream = self.detector.stream(video, lambda frame: frame[1])
                for (index, _), image, found in progress(stream, total=video.length, unit="frame"):
                    found = self._record(found, source, frame=index)
                    for tag, draw in self.pictures.plan(image, found, fixed_size=True).items():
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

    def _record(self, found: Instances, source: Source, **extra: int) -> Instances:
        self.best_score = max([self.best_score, *found.scores.tolist()])
        if limit := self.detector.backend.limit_reached(found):
            self.limited[limit].add(source.path)
        found = self.pictures.select(found)
        # Indexing copies: Detectron2's converter shifts keypoints in place.
        for record in instances_to_coco_json(found[torch.arange(len(found))], self.frames):
            name = self.detector.class_names[record["category_id"]]
            record |= {"file_name": str(source.path), "class_name": name, **extra}
            separator = "," if self.detections else ""
            with naming(self.records.name):
                self.records.write(f"{separator}\n{json.dumps(record)}".encode())
            self.detections += 1
        self.frames += 1
        return found
