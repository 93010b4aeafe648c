"""A whole evaluation: from what the user typed to results.json and the reports."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from detectron2.utils import comm

from ..checkpoints.building import load_model
from ..checkpoints.format import Checkpoint, decode_photos
from ..checkpoints.keywords import AnyPath, Opts, overrides
from ..checkpoints.merging import ConfigSource, parse_overrides
from ..checkpoints.provenance import open_datasets
from ..checkpoints.settings import Settings, is_exported
from ..checkpoints.user_modules import Imports, importing
from ..data.named_splits import Datasets, Photos, Split
from ..errors import InputError
from ..inference.detector import Detector
from ..inference.onnx_backend import OnnxBackend
from ..modeling.crowds import crowd_limit
from ..name_lists import Names
from ..outputs.calls import command
from ..outputs.console import some_of
from ..outputs.earlier import Earlier
from ..outputs.run_folder import claimed, earlier_run, holds_run
from .evaluator import Evaluator, score_detector, summary
from .reports import reports_in, write_reports
from .thresholds import DEFAULT, Threshold, best_threshold

logger = logging.getLogger(__name__)


@command
@importing
def evaluate(
    *,
    weights: AnyPath | None = None,
    data: AnyPath | None = None,
    format: str | None = None,
    split: str | None = None,
    output: AnyPath | None = None,
    config_file: ConfigSource | None = None,
    opts: Opts = (),
    imports: Imports = (),
    class_names: Names | None = None,
    tile: int | bool | None = None,
    confidence_threshold: float | None = None,
    resume: bool = False,
) -> dict[str, Any]:
    """Score a detector and write its reports, as `relation-rcnn eval` does.

    Args:
        weights: a checkpoint, or an exported `.onnx` file. Default: the bundled model.
        data: a dataset's folder, a YOLO data.yaml or a COCO JSON file. Default: the config's.
        format: which labels to read, in a folder that holds more than one kind.
        split: default: the validation split or, with none, all that was not trained on.
        output: the folder for the reports. Default: `eval` in the config's OUTPUT_DIR.
        config_file: a file or a `CfgNode`. Default: the checkpoint's own.
        opts: config overrides, as `["KEY", value, ...]` or a dictionary.
        imports: your own modules, as `--import` takes them.
        class_names: for weights that carry none: a list, "a,b,c" or a text file.
        tile: detect on tiles of this side, as `Detector` does. Default: as the checkpoint says.
        confidence_threshold: the lowest score that precision, recall and the pictures count. AP
            does not depend on it. Default: the one with the best F1 on the validation split.
        resume: score the last checkpoint in the output folder, as Detectron2's flag does.

    Returns:
        The evaluator's dictionary, as in results.json: `["bbox"]["AP"]`, `["coverage"]`,
        `["confidence"]["threshold"]` and so on. For several splits, that under each one's label.

    Raises:
        InputError: for a mistake in the arguments, the config or the data.
    """
    threshold = None if confidence_threshold is None else Threshold.given(confidence_threshold)
    opts = overrides(opts, data=data, format=format, output=output)
    if resume:
        weights = earlier_run(Path(Settings(config_file, opts).cfg.OUTPUT_DIR), True) or weights
    if is_exported(weights):
        detector = Detector(weights, config_file, opts=opts, class_names=class_names, tile=tile)
        assert isinstance(detector.backend, OnnxBackend)
        datasets = Datasets(detector.cfg, decode_photos(detector.backend.trained_photos))
        splits = datasets.to_score(split)
        validation = [] if threshold else _validation(datasets, splits[0], named=bool(split))
        if detector.tile:  # the file's limit holds for a tile, so an image may have more to score
            room = crowd_limit(max(s.most_objects for s in splits + validation))
            detector.cfg.merge_from_list(["TEST.DETECTIONS_PER_CROWDED_IMAGE", room])
    else:
        settings = Settings.for_weights(config_file, weights, opts)
        datasets = open_datasets(settings)
        splits = datasets.to_score(split)
        validation = [] if threshold else _validation(datasets, splits[0], named=bool(split))
        settings.fit_to_crowds(max(s.most_objects for s in splits + validation))
        names = class_names or names_for(settings.checkpoint, splits[0])
        cfg, model, names = load_model(settings, names)
        settings.fit_test_mirroring(names, splits)
        detector = Detector.from_model(cfg, model, names, tile=tile)

    cfg = detector.cfg
    weights = weights or cfg.MODEL.WEIGHTS
    logger.info("Weights: %s", weights)
    folder = Path(cfg.OUTPUT_DIR) / ("" if "OUTPUT_DIR" in parse_overrides(opts) else "eval")
    if holds_run(folder):
        folder /= "eval"
    evaluators = [Evaluator(cfg, s, detector.class_names, trained=datasets.trained) for s in splits]
    results: dict[str, Any] = {}
    with claimed(folder):
        if not threshold and validation != splits[:1]:
            threshold = _threshold_on(validation, detector, datasets.trained)
        for evaluator in evaluators:
            scores = score_detector(evaluator, detector, evaluator.split)
            logger.info("%s: %s", evaluator.split.label, summary(scores))
        if comm.is_main_process():
            results = _replace_reports(folder, evaluators, threshold, Path(weights).name)
    if is_exported(weights) and not detector.tile:
        _name_crowds_past(cfg.TEST.DETECTIONS_PER_IMAGE, splits)
    return comm.all_gather(results)[0]


def _validation(datasets: Datasets, scored: Split, *, named: bool) -> list[Split]:
    """The split to choose the threshold on, if there is one. It is never a test split."""
    if not (named or scored.label.endswith("/test")):
        return [scored]
    for name in (None, "val"):  # the config's, and then the folder's
        with suppress(InputError):  # a config may name data that is not on this machine
            if found := [s for s in datasets.test(name) if not s.label.endswith("/test")]:
                return found[:1]
    return []


def _threshold_on(validation: list[Split], detector: Detector, trained: Photos) -> Threshold:
    """Run the detector on the validation split, only to choose the threshold."""
    for split in validation:
        if split.records and len(split.lacks(detector.class_names)) < len(detector.class_names):
            logger.info("Choosing the confidence threshold on %s.", split.label)
            evaluator = Evaluator(detector.cfg, split, detector.class_names, trained=trained)
            score_detector(evaluator, detector, evaluator.split)
            return best_threshold(evaluator.matches(), evaluator.lowest_score)
    return DEFAULT


def _replace_reports(
    output: Path, evaluators: list[Evaluator], threshold: Threshold | None, model: str
) -> dict[str, Any]:
    earlier = Earlier(output)
    with TemporaryDirectory(".partial", ".", output) as name:
        staged = Path(name)
        results = write_reports(staged, evaluators, threshold, model)
        for path in reports_in(output):
            if not (staged / path.name).exists():  # it would pass for this model's
                earlier.set_aside(path)
        for new in list(staged.iterdir()):
            earlier.replace(output / new.name, new)
    logger.info("Wrote report.html, results.json, the detections and the plots to %s", output)
    earlier.report()
    return results


def _name_crowds_past(limit: int, splits: Sequence[Split]) -> None:
    """Warn of the images whose labels need more detections than an ONNX file can give."""
    counts = {r["file_name"]: len(r["annotations"]) for split in splits for r in split.records}
    needed = {name: crowd_limit(count) or count for name, count in counts.items()}
    if past := [name for name, count in needed.items() if 0 <= limit < count]:
        logger.warning(
            "The ONNX file's fixed limit of %d detections is too low for %s, which may lower the "
            "AP. Export it again with TEST.DETECTIONS_PER_IMAGE %d.",
            *(limit, some_of(past), max(needed.values())),
        )


def names_for(checkpoint: Checkpoint | None, split: Split) -> list[str] | None:
    """What the classes of nameless weights are, if stock Detectron2 trained them on this data."""
    if checkpoint is None or checkpoint.class_names:
        return None
    for names in (split.categories, split.classes):
        if len(names) == checkpoint.num_classes:
            mapping = ", ".join(f"{index} = {name}" for index, name in enumerate(names))
            logger.info("The weights name no classes. By the data's category ids: %s.", mapping)
            return names
    if checkpoint.num_classes is None:
        return None
    raise InputError(
        f"{checkpoint.path} has {checkpoint.num_classes} unnamed classes (in "
        f"roi_heads.box_predictor.cls_score), but {split.label} has {len(split.categories)}. "
        "Name them with --class-names."
    )
