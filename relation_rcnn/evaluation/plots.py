"""An evaluation's and a training run's pictures, as files of their own."""

import json
import logging
import warnings
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text

from ..data import read_image
from ..outputs.console import some_of
from ..outputs.drawing import DEFAULT_FONT, draw_boxes, font_for
from ..outputs.panels import grid, thumbnail, title_bar
from ..outputs.writing import atomic_write, write_image
from .figures import Figures
from .matching import IOU, Matches

logger = logging.getLogger(__name__)

MOST_CLASSES = 30  # drawn in one picture: those with the most objects
SAMPLES, SAMPLE_SIDE = 9, 520
CURVES = "class_ap.png", "precision_recall.png"  # which need detections
CONFUSION, PREDICTIONS = "confusion_matrix.png", "sample_predictions.jpg"
PICTURES = *CURVES, CONFUSION, PREDICTIONS


def write_pictures(
    output: Path, report: Figures, matches: Matches, precision: np.ndarray | None
) -> None:
    """Write PICTURES.

    Args:
        report: what report.json holds.
        precision: COCOeval's, as (IoU, recall, class), or None if there were no detections.
    """
    classes, threshold = report["classes"], report["confidence"]["threshold"]
    shown = np.argsort([-row["hits"] - row["misses"] for row in classes], kind="stable")
    shown = shown[:MOST_CLASSES]
    names = [classes[index]["name"] for index in shown]
    if unwritten := [name for name in names if not font_for(name)]:
        message = "The pictures cannot spell %s: install a font that can, such as Noto Sans."
        logger.warning(message, some_of(unwritten))
    places = {name: place for place, name in enumerate([*names, None])}
    matrix = np.zeros((len(places),) * 2, int)
    for pair in report["confusions"]:
        if pair["true"] in places and pair["predicted"] in places:
            matrix[places[pair["true"]], places[pair["predicted"]]] = pair["count"]
    names = [name.replace("$", r"\$") for name in names]  # $ would start math text
    note = ""
    if len(shown) < len(classes):
        note = f"\nthe {len(shown)} most frequent of {len(classes)} classes"
    if precision is not None:
        curves = np.ma.masked_less(precision[:, :, shown], 0)
        for axes, name in zip(
            (_class_ap(curves, names), _precision_recall(curves[0], names)), CURVES
        ):
            _save(axes, output / name, note)
    else:
        for name in CURVES:  # an earlier model's would pass for this one's
            (output / name).unlink(missing_ok=True)
    _save(_confusion(matrix, names, threshold), output / CONFUSION, note)
    write_image(output / PREDICTIONS, _samples(matches, threshold))


def write_training_curves(output: Path) -> None:
    """Loss and AP against the step, from metrics.json."""
    series: dict[str, dict[int, float]] = defaultdict(dict)
    for line in (output / "metrics.json").read_text().splitlines():
        try:
            entry = json.loads(line)
        except json.JSONDecodeError:  # a line cut short when the run was killed
            continue
        for name, value in entry.items():
            series[name][entry["iteration"] + 1] = value
    losses = [name for name in series if "loss" in name]
    aps = [name for name in series if name.endswith(("/AP", "/AP50", "/AP75"))]
    for file, title, names in (("loss_curves", "Loss", losses), ("ap_curves", "AP", aps)):
        if names:
            axes = _axes(title, "step", title)
            for name in names:
                style = ".-" if len(series[name]) < 30 else "-"
                axes.plot(*zip(*sorted(series[name].items())), style, label=name)
            axes.set(xlim=(0, None), ylim=(0, None))
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
            _save(axes, output / f"{file}.png")


def _axes(title: str, x_label: str, y_label: str, size: tuple[float, float] = (8, 5)) -> Axes:
    axes = Figure(figsize=size).subplots()
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    return axes


def _save(axes: Axes, path: Path, note: str = "") -> None:
    axes.set_title(axes.get_title() + note)
    assert isinstance(axes.figure, Figure)
    for text in axes.figure.findobj(Text):
        if (font := font_for(text.get_text())) not in (None, DEFAULT_FONT):
            text.get_fontproperties().set_file(font)
    with atomic_write(path) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        axes.figure.savefig(file, format="png", dpi=110, bbox_inches="tight")


def _class_ap(precision: np.ndarray, names: list[str]) -> Axes:
    axes = _axes("AP for each class", "AP, over IoU 0.5 to 0.95", "", (7, 1.5 + 0.3 * len(names)))
    ap = np.ma.filled(100 * precision.mean(axis=(0, 1)), np.nan)
    bars = axes.barh(range(len(names)), np.nan_to_num(ap), tick_label=names)
    axes.bar_label(bars, ["no objects" if np.isnan(v) else f"{v:.1f}" for v in ap], padding=3)
    axes.set_xlim(0, 100)
    axes.invert_yaxis()
    return axes


def _precision_recall(precision: np.ndarray, names: list[str]) -> Axes:
    axes = _axes(f"Precision and recall at IoU {IOU}", "recall", "precision")
    lines = axes.plot(np.linspace(0, 1, len(precision)), precision)
    for index, line in enumerate(lines):
        line.set(linestyle=["-", "--", ":"][index // 10 % 3])
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    axes.legend(lines, names, loc="upper left", bbox_to_anchor=(1, 1), ncols=1 + len(names) // 16)
    return axes


def _confusion(matrix: np.ndarray, names: list[str], threshold: float) -> Axes:
    side = 3.5 + 0.35 * len(names)
    axes = _axes(
        f"Counts at score {threshold:g} and IoU {IOU}, shaded by share of the row",
        "predicted",
        "true",
        (side, side),
    )
    share = matrix / matrix.sum(axis=1, keepdims=True).clip(min=1)
    axes.imshow(share, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(matrix)), [*names, "(missed)"], rotation=45, ha="right")
    axes.set_yticks(range(len(matrix)), [*names, "(background)"])
    for row, column in zip(*matrix.nonzero()):
        color = "white" if share[row, column] > 0.5 else "black"
        axes.text(column, row, str(matrix[row, column]), ha="center", va="center", color=color)
    return axes


def _samples(matches: Matches, threshold: float) -> np.ndarray:
    records, classes = matches.split.records, matches.split.classes
    confident, panels = matches.above(threshold).detections, []
    for image in range(0, len(records), max(len(records) // SAMPLES, 1))[:SAMPLES]:
        small, scale = thumbnail(read_image(records[image]["file_name"]), SAMPLE_SIDE)
        found = confident[confident["image"] == image]
        boxes = found["box"] * scale
        boxes[:, 2:] += boxes[:, :2]
        labels = [f"{classes[row['label']]} {row['score']:.0%}" for row in found]
        for box in matches.objects["box"][matches.objects["image"] == image]:
            cv2.rectangle(small, [round(v * scale) for v in box], (255, 255, 255))
        panel = np.zeros((SAMPLE_SIDE, SAMPLE_SIDE, 3), np.uint8)
        panel[: small.shape[0], : small.shape[1]] = draw_boxes(small, boxes, labels, found["label"])
        # OpenCV's font has ASCII alone, and it crashes on a name that is not UTF-8.
        name = Path(records[image]["file_name"]).name[:22].encode("ascii", "replace").decode()
        caption = f"{name}: {len(found)} at score {threshold:g}; labels in white"
        panels.append(np.vstack([title_bar(caption, SAMPLE_SIDE, 0.6), panel]))
    return grid(panels)
