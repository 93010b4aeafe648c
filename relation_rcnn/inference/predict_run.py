"""A whole `predict` run: drawn pictures and detections.json, in constant memory."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
import torch
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import Instances

from ..data import read_image
from ..errors import InputError
from ..outputs.console import progress
from ..outputs.writing import atomic_write, write_image
from .detector import Detector, ahead
from .pictures import Pictures
from .sources import MEDIA_SUFFIXES, Destinations, Source, Video

logger = logging.getLogger(__name__)

WRITABLE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"}
CODECS = {".mp4": "mp4v", ".mkv": "mp4v", ".mov": "mp4v", ".avi": "MJPG"}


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
    """Returns the number of sources that could not be read."""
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

    detector.backend.lower_threshold(threshold)
    pictures = Pictures(detector, select, show_relations=show_relations, compare=compare)
    destinations = Destinations(output, sources)
    records = destinations.claim(Path("detections.json"))
    with atomic_write(records) as file:
        run = _Run(detector, pictures, destinations, file)
        file.write(b"[")
        interrupted = False
        try:
            run.images([source for source in sources if not source.is_video])
            for source in sources:
                if source.is_video:
                    run.video(source)
        except KeyboardInterrupt:  # the way to stop a camera; what is done is kept
            interrupted = all(source.camera is None for source in sources)
        file.write(b"\n]\n")
    logger.info(
        "Images and frames: %d. Detections: %d. Wrote the pictures and %s to %s",
        *(run.frames, run.detections, records.name, output.absolute()),
    )
    if run.best_score and not run.detections:
        logger.info("The best score was %.2f: see --confidence-threshold.", run.best_score)
    if interrupted:
        raise KeyboardInterrupt
    return run.failures


class _Run:
    def __init__(
        self, detector: Detector, pictures: Pictures, destinations: Destinations, records: IO[bytes]
    ) -> None:
        self.detector = detector
        self.pictures = pictures
        self.destinations = destinations
        self.records = records
        self.frames = self.detections = self.failures = 0
        self.best_score = 0.0

    def images(self, sources: list[Source]) -> None:
        def jobs() -> Iterator[tuple[Path, Any]]:
            stream = self.detector.stream(sources, self._read)
            for source, image, found in progress(stream, total=len(sources), unit="image"):
                found = self._record(found, source)
                name = source.name
                if name.suffix.lower() not in WRITABLE_SUFFIXES:
                    name = name.with_suffix(".jpg")
                for tag, draw in self.pictures.plan(image, found).items():
                    yield self.destinations.claim(name.with_stem(name.stem + tag)), draw

        if sources:
            for _ in ahead(lambda job: write_image(job[0], job[1]()), jobs(), depth=4):
                pass

    def video(self, source: Source) -> None:
        name = source.name if source.name.suffix in CODECS else source.name.with_suffix(".mp4")
        writers: dict[str, cv2.VideoWriter] = {}
        try:
            video = Video(source)
            stream = self.detector.stream(enumerate(video), lambda frame: frame[1])
            for (index, _), image, found in progress(stream, total=video.length, unit="frame"):
                found = self._record(found, source, frame=index)
                for tag, draw in self.pictures.plan(image, found, fixed_size=True).items():
                    picture = draw()
                    if tag not in writers:
                        path = self.destinations.claim(name.with_stem(name.stem + tag))
                        writers[tag] = _video_writer(path, video.rate, picture)
                    writers[tag].write(picture)
        except InputError as error:
            self._skip(error)
        finally:
            for writer in writers.values():
                writer.release()

    def _read(self, source: Source) -> np.ndarray | None:
        try:
            return read_image(source.path)
        except InputError as error:
            self._skip(error)
            return None

    def _skip(self, error: InputError) -> None:
        logger.error("Skipped: %s", error)
        self.failures += 1

    def _record(self, found: Instances, source: Source, **extra: int) -> Instances:
        self.best_score = max([self.best_score, *found.scores.tolist()])
        found = self.pictures.select(found)
        # Indexing copies: Detectron2's converter shifts keypoints in place.
        for record in instances_to_coco_json(found[torch.arange(len(found))], self.frames):
            name = self.detector.class_names[record["category_id"]]
            record |= {"file_name": str(source.path), "class_name": name, **extra}
            separator = "," if self.detections else ""
            self.records.write(f"{separator}\n{json.dumps(record)}".encode())
            self.detections += 1
        self.frames += 1
        return found


def _video_writer(path: Path, rate: float, frame: np.ndarray) -> cv2.VideoWriter:
    codec = cv2.VideoWriter.fourcc(*CODECS[path.suffix])
    writer = cv2.VideoWriter(str(path.absolute()), codec, rate, frame.shape[1::-1])
    if not writer.isOpened():
        raise OSError(f"OpenCV cannot write the video {path}.")
    return writer
