"""A whole evaluation: from what the user typed to results.json and the reports."""

import logging
from collections.abc import Sequence
from pathlib import Path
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
from ..outputs.run_folder import earlier_run
from .eval_folder import eval_folder, replacing_reports
from .evaluator import Evaluator, score_detector, summary
from .plots import report_names, write_reports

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
    output = eval_folder(output)
    evaluators = [Evaluator(cfg, s, detector.class_names, trained=datasets.trained) for s in splits]
    with replacing_reports(output, report_names(len(splits))):
        for evaluator in evaluators:
            results = score_detector(evaluator, detector, evaluator.split)
            logger.info("%s: %s", evaluator.split.label, summary(results))
        if comm.is_main_process():
            write_reports(output, evaluators)
            logger.info("Wrote results.json, the detections and the reports to %s", output)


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
