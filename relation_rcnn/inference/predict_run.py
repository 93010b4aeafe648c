"""A whole `predict` run: drawn pictures, detections.json and labels, an image at a time."""

import errno
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
import torch
from detectron2.structures import Instances

from ..checkpoints.keywords import AnyPath, Opts, overrides
from ..checkpoints.merging import ConfigSource
from ..checkpoints.user_modules import Imports, importing
from ..data.named_splits import respelled
from ..errors import InputError
from ..name_lists import Names, listed
from ..outputs.box_masks import coco_records
from ..outputs.calls import command
from ..outputs.console import progress, some_of
from ..outputs.destinations import DATASET, Destinations
from ..outputs.video_writing import CODECS, VideoWriter
from ..outputs.writing import encode_image, naming
from ..paths import BUNDLED_MODEL
from .detector import Detector
from .pictures import Pictures
from .pre_labels import PreLabels
from .read_ahead import ahead
from .sources import MEDIA_SUFFIXES, Source, Video, find_sources

logger = logging.getLogger(__name__)

WRITABLE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff"}
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class PredictionFiles:
    """What `predict` returns.

    Attributes:
        output: the folder of the pictures.
        detections: the JSON file of COCO result records.
        dataset: the folder that `save_labels` wrote, if it was given.
    """

    output: Path
    detections: Path
    dataset: Path | None


@command
@importing
def predict(
    inputs: AnyPath | int | Iterable[AnyPath | int] = (),
    *,
    weights: AnyPath | None = None,
    output: AnyPath = "output/predict",
    config_file: ConfigSource | None = None,
    opts: Opts = (),
    imports: Imports = (),
    class_names: Names | None = None,
    confidence_threshold: float = 0.5,
    classes: Names = (),
    tile: int | bool | None = None,
    save_labels: str | None = None,
    frame_step: int = 1,
    show_relations: bool = False,
    compare: bool = False,
    webcam: bool = False,
) -> PredictionFiles:
    """Detect objects and write pictures and records of them, as `relation-rcnn predict` does.

    Args:
        inputs: one or several images, globs, folders, videos or cameras' numbers.
        weights, config_file, opts, imports, class_names, tile: as for `Detector`.
        output: a folder, or a file name for a single input.
        confidence_threshold: the lowest final score to keep.
        classes: those to keep, if not all, in any form that `class_names` takes.
        save_labels: "coco", "yolo" or "voc", to write a dataset in `output`/dataset.
        frame_step: the dataset takes every Nth frame of a video.
        show_relations: also draw what each detection attended to.
        compare: also draw the stock result beside ours.
        webcam: also read camera 0, until Ctrl-C.

    Returns:
        The paths of what was written.

    Raises:
        InputError: for a mistake in the arguments or, once the rest are done, a failed input.
    """
    words = _as_words(inputs)
    if not words and not webcam:
        raise InputError("No input: name images, folders or videos first, before any flag.")
    if not 0 <= confidence_threshold <= 1:
        raise InputError(f"--confidence-threshold is {confidence_threshold}; use 0 to 1.")
    if frame_step < 1:
        raise InputError(f"--frame-step is {frame_step}; it must be above 0.")
    sources = find_sources(words, Path(output), webcam=webcam)
    detector = Detector(
        weights, config_file, opts=overrides(opts), class_names=class_names, tile=tile
    )
    if detector.cfg.MODEL.WEIGHTS == BUNDLED_MODEL:
        logger.info(
            "The bundled model knows only these classes: %s. For COCO's 80, add --weights coco.",
            ", ".join(detector.class_names),
        )
    return predict_with(
        detector,
        sources,
        Path(output),
        threshold=confidence_threshold,
        classes=listed(classes),
        show_relations=show_relations,
        compare=compare,
        save_labels=save_labels,
        frame_step=frame_step,
    )


def _as_words(inputs: object) -> list[str]:
    given = [*inputs] if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
    if not all(isinstance(each, str | int | PathLike) for each in given):
        raise InputError("predict takes paths and cameras. For images in memory, use Detector.")
    return [str(each) for each in given]


def predict_with(
    detector: Detector,
    sources: list[Source],
    output: Path,
    *,
    threshold: float = 0.5,
    classes: Sequence[str] = (),
    show_relations: bool = False,
    compare: bool = False,
    save_labels: str | None = None,
    frame_step: int = 1,
) -> PredictionFiles:
    """As `predict`, with a detector that is loaded and sources that are found."""
    classes = respelled(classes, detector.class_names)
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
    destinations = Destinations(output, [source.path for source in sources], bool(save_labels))
    with ExitStack() as cleanup:
        labels = None
        if save_labels:
            names = detector.class_names
            labels = PreLabels(output / DATASET, save_labels, sources, names, classes, frame_step)
            cleanup.callback(labels.discard)
        with destinations.writing(Path("detections.json")) as records:
            with records.open("wb") as file:
                run = _Run(detector, pictures, destinations, file, labels)
                stop = run.all_of(sources)
            if not run.frames:
                records.unlink()
        run.report()
        if labels and labels.images:
            labels.finish()
            destinations.note(labels.folder)
    # Ctrl-C is the way to stop a camera.
    has_camera = any(source.camera is not None for source in sources)
    if stop and not (has_camera and isinstance(stop, KeyboardInterrupt)):
        raise stop
    if run.failed:
        raise InputError(f"{len(run.failed)} of {len(sources)} inputs failed.")
    return PredictionFiles(output, destinations.last, labels.folder if labels else None)


class _Run:
    def __init__(
        self,
        detector: Detector,
        pictures: Pictures,
        destinations: Destinations,
        records: IO[bytes],
        labels: PreLabels | None,
    ) -> None:
        self.detector = detector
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
            stream = self.detector.stream(sources, lambda s: s.path, self._fail, paste=False)
            for source, image, found in progress(stream, total=len(sources), unit="image"):
                found = self._record(found, source)
                if self.labels:
                    with self._alone(source):
                        self.labels.label(source, image, found)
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
                stream = self.detector.stream(video, lambda frame: frame[1], paste=False)
                for (index, _), image, found in progress(stream, total=video.length, unit="frame"):
                    found = self._record(found, source, frame=index)
                    if self.labels:
                        self.labels.label(source, image, found, index)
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
        if limit := self.detector.limit_reached(found):
            self.limited[limit].add(source.path)
        found = self.pictures.select(found)
        for record in coco_records(found, self.frames):
            name = self.detector.class_names[record["category_id"]]
            record |= {"file_name": str(source.path), "class_name": name, **extra}
            separator = "," if self.detections else ""
            with naming(self.records.name):
                self.records.write(f"{separator}\n{json.dumps(record)}".encode())
            self.detections += 1
        self.frames += 1
        return found
