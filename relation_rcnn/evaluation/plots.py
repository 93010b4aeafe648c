"""What an evaluation leaves: results.json, the detections, and pictures of what the model did."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pycocotools.mask import iou as coco_iou

from ..data import read_image
from ..outputs.drawing import draw_boxes
from ..outputs.panels import grid, thumbnail, title_bar
from ..outputs.writing import atomic_write, write_image, write_json
from .evaluator import Evaluator

MOST_CLASSES = 30  # drawn in one picture: those with the most objects
SCORE, IOU = 0.5, 0.5  # for the confusion matrix and the samples
SAMPLES, SAMPLE_SIDE = 9, 520
CURVES = "class_ap.png", "precision_recall.png"  # which need detections
CONFUSION, PREDICTIONS = "confusion_matrix.png", "sample_predictions.jpg"
COCO_FILES = "coco_instances_results", "coco_ground_truth"  # a second split's end in _2


def reports_in(folder: Path) -> list[Path]:
    """The files in the folder that have the names of `write_reports`'s."""
    coco = [f"{stem}{end}.json" for stem in COCO_FILES for end in ("", "_[0-9]", "_[0-9][0-9]")]
    patterns = "results.json", *coco, *CURVES, CONFUSION, PREDICTIONS
    return [path for pattern in patterns for path in folder.glob(pattern) if path.is_file()]


def write_reports(output: Path, evaluators: list[Evaluator]) -> None:
    """results.json, the detections and the labels for every split, and pictures for the first."""
    results = {e.split.label: e.results | {"coverage": e.coverage} for e in evaluators}
    first = evaluators[0]
    write_json(output / "results.json", results if len(results) > 1 else results[first.split.label])
    for number, evaluator in enumerate(evaluators, 1):
        end = f"_{number}" if number > 1 else ""
        for stem, make in zip(COCO_FILES, (evaluator.coco_results, evaluator.coco_ground_truth)):
            with atomic_write(output / f"{stem}{end}.json") as file:
                file.write(json.dumps(make()).encode())
    records, classes = first.split.records, first.split.classes
    found = {key: [d for d in ds if d["score"] >= SCORE] for key, ds in first.detections.items()}
    matrix = confusion_matrix(records, found, len(classes))
    shown = np.argsort(-matrix[:-1].sum(axis=1), kind="stable")[:MOST_CLASSES]
    names = [classes[index].replace("$", r"\$") for index in shown]  # $ would start math text
    note = ""
    if len(shown) < len(classes):
        note = f"\nthe {len(shown)} most frequent of {len(classes)} classes"
    if "bbox" in first.curves:
        precision = first.curves["bbox"][:, :, shown, 0, -1]  # IoU, recall, class
        precision = np.ma.masked_less(precision, 0)
        for axes, name in zip(
            (_class_ap(precision, names), _precision_recall(precision[0], names)), CURVES
        ):
            _save(axes, output / name, note)
    else:
        for name in CURVES:  # an earlier model's would pass for this one's
            (output / name).unlink(missing_ok=True)
    kept = [*shown, len(classes)]
    _save(_confusion(matrix[np.ix_(kept, kept)], names), output / CONFUSION, note)
    write_image(output / PREDICTIONS, _samples(records, found, classes))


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


def confusion_matrix(
    records: list[dict[str, Any]], found: dict[Any, list[dict[str, Any]]], num_classes: int
) -> np.ndarray:
    """Counts by true class and predicted class. The last row and column are the background."""
    matrix = np.zeros((num_classes + 1,) * 2, dtype=int)
    for record in records:
        objects = record["annotations"]
        crowd = np.array([bool(box.get("iscrowd")) for box in objects], dtype=bool)
        free = ~crowd
        for detection in sorted(found.get(record["image_id"], []), key=lambda d: -d["score"]):
            truth = np.array([box["bbox"] for box in objects], dtype=float).reshape(-1, 4)
            overlap = np.ravel(coco_iou(np.array([detection["bbox"]]), truth, crowd.astype("u1")))
            if (overlap * free).max(initial=0) >= IOU:
                match = (overlap * free).argmax()
                free[match] = False
                matrix[objects[match]["category_id"], detection["class"]] += 1
            elif (overlap * crowd).max(initial=0) < IOU:
                matrix[-1, detection["class"]] += 1
        for index in np.flatnonzero(free):
            matrix[objects[index]["category_id"], -1] += 1
    return matrix


def _axes(title: str, x_label: str, y_label: str, size: tuple[float, float] = (8, 5)) -> Axes:
    axes = Figure(figsize=size).subplots()
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    return axes


def _save(axes: Axes, path: Path, note: str = "") -> None:
    axes.set_title(axes.get_title() + note)
    assert isinstance(axes.figure, Figure)
    with atomic_write(path) as file:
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


def _confusion(matrix: np.ndarray, names: list[str]) -> Axes:
    side = 3.5 + 0.35 * len(names)
    axes = _axes(
        f"Counts at score {SCORE} and IoU {IOU}, shaded by share of the row",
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


def _samples(
    records: list[dict[str, Any]], found: dict[Any, list[dict[str, Any]]], classes: list[str]
) -> np.ndarray:
    panels = []
    for record in records[:: max(len(records) // SAMPLES, 1)][:SAMPLES]:
        small, scale = thumbnail(read_image(record["file_name"]), SAMPLE_SIDE)
        detections = found.get(record["image_id"], [])
        boxes = np.array([d["bbox"] for d in detections]).reshape(-1, 4) * scale
        boxes[:, 2:] += boxes[:, :2]
        labels = [f"{classes[d['class']]} {d['score']:.0%}" for d in detections]
        panel = np.zeros((SAMPLE_SIDE, SAMPLE_SIDE, 3), np.uint8)
        for box in record["annotations"]:
            cv2.rectangle(small, [round(v * scale) for v in box["bbox"]], (255, 255, 255))
        ids = [d["class"] for d in detections]
        panel[: small.shape[0], : small.shape[1]] = draw_boxes(small, boxes, labels, ids)
        name = Path(record["file_name"]).name[:22]
        caption = f"{name}: {len(ids)} at score {SCORE}; labels in white"
        panels.append(np.vstack([title_bar(caption, SAMPLE_SIDE, 0.6), panel]))
    return grid(panels)
