"""A whole `predict` run: drawn pictures, detections.json and labels, an image at a time.

What needs PyTorch or Detectron2 is imported only on use, as an ONNX file runs without them.
"""

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..checkpoints.keywords import AnyPath, Opts, is_exported, overrides
from ..checkpoints.user_modules import Imports, importing
from ..data.formats.class_names import respelled
from ..errors import InputError
from ..name_lists import Names, listed
from ..outputs.calls import command
from ..outputs.destinations import DATASET, Destinations
from ..outputs.detections import DetectionArrays
from .exported.onnx_detector import OnnxDetector
from .results.result_writer import ResultWriter
from .sources import MEDIA_SUFFIXES, Source, find_sources
from .streaming import BaseDetector

if TYPE_CHECKING:
    from ..checkpoints.merging import ConfigSource
    from .detector import Detector

logger = logging.getLogger(__name__)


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
    config_file: "ConfigSource | None" = None,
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
    detector: BaseDetector[Any] | None = None
    if weights and is_exported(weights):
        if show_relations or compare:
            raise InputError("--show-relations and --compare need a PyTorch checkpoint.")
        if not (config_file or opts or tile):
            detector = OnnxDetector(fspath(weights), class_names, tile)
    if detector is None or detector.tile:  # the file may ask for tiles, which PyTorch merges
        detector = _torch_detector(
            weights, config_file, opts=overrides(opts), class_names=class_names, tile=tile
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


def _torch_detector(*args: Any, **keywords: Any) -> "Detector":
    from .. import Detector  # this says how to get Detectron2, if that is missing
    from ..paths import BUNDLED_MODEL

    detector = Detector(*args, **keywords)
    if detector.cfg.MODEL.WEIGHTS == BUNDLED_MODEL:
        logger.info(
            "The bundled model knows only these classes: %s. For COCO's 80, add --weights coco.",
            ", ".join(detector.class_names),
        )
    return detector


def _as_words(inputs: object) -> list[str]:
    given = [*inputs] if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
    if not all(isinstance(each, str | int | PathLike) for each in given):
        raise InputError("predict takes paths and cameras. For images in memory, use Detector.")
    return [str(each) for each in given]


def predict_with(
    detector: BaseDetector[Any],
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
    kept = np.array([not classes or name in classes for name in detector.class_names])

    def wanted(found: DetectionArrays) -> np.ndarray:
        return (found.scores >= threshold) & kept[found.classes]

    detector.backend.keep_all(threshold, detector.overridden)
    pictures = None
    if show_relations or compare:
        from .results.pictures import Pictures

        pictures = Pictures(detector, wanted, show_relations=show_relations, compare=compare)
    destinations = Destinations(output, [source.path for source in sources], bool(save_labels))
    with ExitStack() as cleanup:
        labels = None
        if save_labels:
            from .results.pre_labels import PreLabels

            names = detector.class_names
            labels = PreLabels(output / DATASET, save_labels, sources, names, classes, frame_step)
            cleanup.callback(labels.discard)
        with destinations.writing(Path("detections.json")) as records:
            with records.open("wb") as file:
                run = ResultWriter(detector, wanted, pictures, destinations, file, labels)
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
