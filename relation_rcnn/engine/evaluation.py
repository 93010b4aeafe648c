"""A whole evaluation: from what the user typed to results.json and the reports."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.utils import comm

from ..errors import InputError
from .checkpoints import Checkpoint
from .configs import is_exported, load_config, overrides, typed_config
from .crowding import make_room_for_crowds
from .datasets import Datasets, Split
from .detector import Detector
from .evaluator import Evaluator, summary
from .loading import build_loaded
from .reports import write_reports
from .runs import earlier_run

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
        weights = earlier_run(Path(typed_config(config_file, opts).OUTPUT_DIR), True) or weights
    exported = (
        Detector(weights, config_file, opts=opts, class_names=class_names)
        if is_exported(weights)
        else None
    )
    cfg, checkpoint = (exported.cfg, None) if exported else load_config(config_file, weights, opts)
    splits = Datasets(cfg).to_score(split)
    if not exported:
        make_room_for_crowds(cfg, overrides(opts), max(s.most_objects for s in splits))
    names = class_names or names_for(checkpoint, splits[0])
    detector = exported or Detector.from_model(*build_loaded(cfg, checkpoint, opts, names))

    logger.info("Weights: %s", weights or cfg.MODEL.WEIGHTS)
    output = Path(cfg.OUTPUT_DIR) / ("" if "OUTPUT_DIR" in overrides(opts) else "eval")
    if (output / "metrics.json").exists():  # leave a training run's own results as they are
        output /= "eval"
    evaluators = [Evaluator(cfg, split, detector.class_names, output) for split in splits]
    for evaluator in evaluators:
        logger.info("%s: %s", evaluator.split.label, summary(evaluator.score_detector(detector)))
    if comm.is_main_process():
        write_reports(output, evaluators)
        logger.info("Wrote results.json and the reports to %s", output)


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
