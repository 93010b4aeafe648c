"""report.html: one page with no scripts, which loads nothing from anywhere else."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from .error_kinds import KINDS
from .figures import Figures
from .gallery import Mark, around, whole_image
from .matching import Matches
from .thresholds import Threshold

PHOTOS = 24  # in each of the two galleries
MIX_UPS = 10


def render(
    report: Figures, matches: Matches, threshold: Threshold, results: dict[str, Any], model: str
) -> bytes:
    """The page, in UTF-8. It names each file only by its path below the split's folder.

    Args:
        report: what report.json holds.
        results: the split's part of results.json.
        model: the name of the weights.
    """
    kept = matches.above(threshold.value)
    wrong = [image for image in report["images"] if image["false_boxes"] or image["misses"]]
    folder = os.path.commonprefix(
        [Path(image["file_name"]).parent.parts for image in report["images"]]
    )
    worst = [(image, whole_image(kept, image["index"])) for image in wrong[:PHOTOS]]
    unlabelled = []
    for found in report["unlabelled"][:PHOTOS]:
        mark = Mark("false", found["class"], f"{found['score']:.2f}", np.array(found["bbox"]))
        unlabelled.append((found, around(kept, found["index"], mark)))
    mix_ups = [
        pair
        for pair in report["confusions"]
        if pair["true"] != pair["predicted"] and None not in (pair["true"], pair["predicted"])
    ]
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "figure": _figure,
        "points": lambda values: _points(report["curve"]["thresholds"], values),
        "short": lambda file: Path(*Path(file).parts[len(folder) :]).as_posix(),
    }
    template = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    page = environment.from_string(template).render(
        report,
        results=results,
        model=model,
        reason=threshold.reason(report["split"]),
        kinds=KINDS,
        ranked=sorted(report["classes"], key=lambda row: (row["recall"] is None, row["F1"] or 0)),
        mix_ups=mix_ups[:MIX_UPS],
        wrong=len(wrong),
        worst=worst,
        unlabelled=unlabelled,
    )
    return page.encode(errors="backslashreplace")  # a file's name need not be UTF-8


def _figure(value: float | None) -> str:
    if value is None or np.isnan(value):
        return "–"
    return f"{value:,}" if isinstance(value, int) else f"{value:.1f}"


def _points(thresholds: list[float], values: list[float | None]) -> str:
    """An SVG polyline's points, in a square of side 100 with 0 at the bottom."""
    pairs = ((x, y) for x, y in zip(thresholds, values) if y is not None)
    return " ".join(f"{100 * x:.0f},{100 - y:.1f}" for x, y in pairs)
