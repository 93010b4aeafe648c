"""The files that an evaluation leaves."""

import json
import logging
from pathlib import Path
from typing import Any

from ..outputs.writing import atomic_write, write_json
from .evaluator import Evaluator
from .figures import Figures, figures
from .page import render
from .plots import PICTURES, write_pictures
from .thresholds import Threshold, best_threshold

logger = logging.getLogger(__name__)

# Each split has these. A second split's stems end in _2.
PER_SPLIT = "report.html", "report.json", "coco_instances_results.json", "coco_ground_truth.json"


def reports_in(folder: Path) -> list[Path]:
    """The files in the folder that have the names of `write_reports`'s."""
    ends = "", "_[0-9]", "_[0-9][0-9]"
    patterns = "results.json", *PICTURES, *(name for end in ends for name in _names(end))
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]


def write_reports(
    output: Path,
    evaluators: list[Evaluator],
    threshold: Threshold | None = None,
    model: str = "model_final.pth",
) -> dict[str, Any]:
    """Write results.json, each split's report, detections and labels, and the first's pictures.

    Args:
        evaluators: each has just scored its split.
        threshold: default: the best on the first split, which must then be for validation.
        model: the name of the weights that were scored, for the page.

    Returns:
        What results.json holds: the evaluator's dictionary with "coverage" and "confidence", or
        for several splits, that under each one's label.
    """
    results: dict[str, Any] = {}
    for number, evaluator in enumerate(evaluators, 1):
        matches, lowest = evaluator.matches(), evaluator.lowest_score
        threshold = threshold or best_threshold(matches, lowest)
        report = figures(matches, threshold, lowest, evaluator.box_precision)
        extras = {"coverage": evaluator.coverage, "confidence": report["confidence"]}
        result = results[evaluator.split.label] = evaluator.results | extras
        _log(report, threshold, lowest)
        page, numbers, detections, labels = _names(f"_{number}" if number > 1 else "")
        write_json(output / numbers, report)
        _write(output / page, render(report, matches, threshold, result, model))
        _write(output / detections, json.dumps(evaluator.coco_results()).encode())
        _write(output / labels, json.dumps(evaluator.coco_ground_truth()).encode())
        if number == 1:
            write_pictures(output, report, matches, evaluator.box_precision)
    if len(results) == 1:
        (results,) = results.values()
    write_json(output / "results.json", results)
    return results


def _names(end: str) -> list[str]:
    return [name.replace(".", f"{end}.") for name in PER_SPLIT]


def _write(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def _log(report: Figures, threshold: Threshold, lowest: float) -> None:
    label, at = report["split"], report["confidence"]
    logger.info("The confidence threshold is %g: %s.", threshold.value, threshold.reason(label))
    if threshold.value < lowest:
        message = "The model keeps no score under %g: lower MODEL.ROI_HEADS.SCORE_THRESH_TEST too."
        logger.warning(message, lowest)
    if at["recall"] is not None:
        rates = [f"{k} {at[k]:.1f}" for k in ("precision", "recall", "F1") if at[k] is not None]
        lost = [f"{kind} {error['lost_AP50']:.1f}" for kind, error in report["errors"].items()]
        logger.info("%s: %s. Lost AP50: %s.", label, ", ".join(rates), ", ".join(lost))
