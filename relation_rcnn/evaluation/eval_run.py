"""A whole evaluation: from what the user typed to results.json and the reports."""

import logging
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from detectron2.utils import comm

from ..checkpoints.building import load_model
from ..checkpoints.format import Checkpoint, decode_photos
from ..checkpoints.merging import parse_overrides
from ..checkpoints.provenance import open_datasets
from ..checkpoints.settings import Settings, is_exported
from ..data.named_splits import Datasets, Split
from ..errors import InputError
from ..inference.detector import Detector
from ..inference.onnx_backend import OnnxBackend
from ..modeling.crowds import crowd_limit
from ..outputs.console import some_of
from ..outputs.earlier import Earlier
from ..outputs.run_folder import claimed, earlier_run, holds_run
from .evaluator import Evaluator, score_detector, summary
from .plots import reports_in, write_reports

logger = logging.getLogger(__name__)


def evaluate(
    config_file: str | None = None,
    weights: str | None = None,
    opts: Sequence[Any] = (),
    *,
    split: str | None = None,
    class_names: list[str] | None = None,
    resume: bool = False,
) -> None:
    """Score a checkpoint or an exported model on the validation data, or on `split`.

    With `resume`, the checkpoint is the last one in OUTPUT_DIR, as in Detectron2.
    """
    if resume:
        weights = earlier_run(Path(Settings(config_file, opts).cfg.OUTPUT_DIR), True) or weights
    if is_exported(weights):
        detector = Detector(weights, config_file, opts=opts, class_names=class_names)
        assert isinstance(detector.backend, OnnxBackend)
        datasets = Datasets(detector.cfg, decode_photos(detector.backend.trained_photos))
        splits = datasets.to_score(split)
    else:
        settings = Settings.for_weights(config_file, weights, opts)
        datasets = open_datasets(settings)
        splits = datasets.to_score(split)
        settings.fit_to_crowds(max(s.most_objects for s in splits))
        names = class_names or names_for(settings.checkpoint, splits[0])
        cfg, model, names = load_model(settings, names)
        settings.fit_test_mirroring(names, splits)
        detector = Detector.from_model(cfg, model, names)

    cfg = detector.cfg
    logger.info("Weights: %s", weights or cfg.MODEL.WEIGHTS)
    output = Path(cfg.OUTPUT_DIR) / ("" if "OUTPUT_DIR" in parse_overrides(opts) else "eval")
    if holds_run(output):
        output /= "eval"
    evaluators = [Evaluator(cfg, s, detector.class_names, trained=datasets.trained) for s in splits]
    with claimed(output):
        for evaluator in evaluators:
            results = score_detector(evaluator, detector, evaluator.split)
            logger.info("%s: %s", evaluator.split.label, summary(results))
        if comm.is_main_process():
            _replace_reports(output, evaluators)
    if is_exported(weights):
        _name_crowds_past(cfg.TEST.DETECTIONS_PER_IMAGE, splits)


def _replace_reports(output: Path, evaluators: list[Evaluator]) -> None:
    earlier = Earlier(output)
    with TemporaryDirectory(".partial", ".", output) as name:
        staged = Path(name)
        write_reports(staged, evaluators)
        for path in reports_in(output):
            if not (staged / path.name).exists():  # it would pass for this model's
                earlier.set_aside(path)
        for new in list(staged.iterdir()):
            earlier.replace(output / new.name, new)
    logger.info("Wrote results.json, the detections and the reports to %s", output)
    earlier.report()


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
