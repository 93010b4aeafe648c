"""Scoring and timing exported files on the validation split."""

import logging
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from ...data.named_splits import Datasets
from ...errors import InputError
from ...evaluation.evaluator import FIELDS, Evaluator, score_detector
from ...inference.detector import Detector
from ...modeling.crowds import crowd_limit
from ...outputs.console import some_of
from ...outputs.writing import partial_file

logger = logging.getLogger(__name__)

TASKS = {"bbox": "box", "segm": "mask", "keypoints": "keypoint"}
Scores = dict[str, float]  # by a name such as "box AP"


class Validation:
    """The validation data of an export. It must be able to score every output of the file.

    Attributes:
        label: the splits' names.
    """

    def __init__(self, cfg: CfgNode, datasets: Datasets, class_names: list[str]) -> None:
        datasets.restore_split()
        splits = datasets.test()
        if not splits:
            raise InputError(
                f"--int8 checks the AP on a validation split, and {cfg.DATASETS.ROOT} has none, "
                "nor enough images that the model was not trained on to hold one out. Add a val "
                "split."
            )
        self.label = " and ".join(split.label for split in splits)
        cfg = cfg.clone()
        room = crowd_limit(max(split.most_objects for split in splits))
        cfg.merge_from_list(["TEST.DETECTIONS_PER_CROWDED_IMAGE", room])
        self._evaluators = [
            Evaluator(cfg, split, class_names, trained=datasets.trained, distributed=False)
            for split in splits
        ]
        for evaluator in self._evaluators:
            _require_labels(cfg, evaluator)

    def scores(self, detector: Detector) -> Scores:
        """Each task's AP on each split."""
        scores = {}
        for evaluator in self._evaluators:
            results = score_detector(evaluator, detector, evaluator.split)
            where = f" on {evaluator.split.label}" if len(self._evaluators) > 1 else ""
            for task in filter(results.__contains__, TASKS):
                scores[f"{TASKS[task]} AP{where}"] = results[task]["AP"]
        return scores


def _require_labels(cfg: CfgNode, evaluator: Evaluator) -> None:
    split, coverage = evaluator.split, evaluator.coverage
    if not coverage["classes_scored"]:
        raise InputError(f"--int8 cannot check the AP on {split.label}, which has no objects.")
    for task, key in (("segm", "MASK_ON"), ("keypoints", "KEYPOINT_ON")):
        if cfg.MODEL[key] and not split.has(FIELDS[task]):
            raise InputError(
                f"--int8 cannot check the {TASKS[task]} AP, since objects in {split.label} have "
                f"no {FIELDS[task]}. Pass data that has, or set MODEL.{key} False."
            )
    if unchecked := coverage["classes_not_in_data"] + coverage["classes_without_objects"]:
        message = "%s has no objects of these classes, so their AP in int8 is not checked: %s."
        logger.warning(message, split.label, some_of(unchecked))


def open_exported(content: bytes, output: Path) -> Detector:
    """The detector that `eval` would make of this file, if it were written to `output`."""
    with partial_file(output) as partial:
        partial.write_bytes(content)
        return Detector(partial)


def milliseconds(detectors: Sequence[Detector], images: Sequence[np.ndarray]) -> list[float]:
    """Each detector's median time for an image. They take turns, so other load hits all alike."""

    def timed(detector: Detector, image: np.ndarray) -> float:
        backend: Any = detector.backend
        start = time.perf_counter()
        backend.detect([backend.prepare(image)])
        return 1000 * (time.perf_counter() - start)

    # The first run at each size sets up memory and kernels, so the faster of two counts.
    rows = [[min(timed(each, image) for _ in range(2)) for each in detectors] for image in images]
    return [statistics.median(column) for column in zip(*rows)]
