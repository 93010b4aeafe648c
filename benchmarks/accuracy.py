"""Remake the accuracy tables and their plot: python -m benchmarks.accuracy --data DIR

It trains what is missing, which takes about 90 minutes on two CPU cores, and resumes.
"""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from relation_rcnn.checkpoints.building import Loaded
from relation_rcnn.evaluation.evaluator import Evaluator, box_ap, score
from relation_rcnn.evaluation.thresholds import counts_at
from relation_rcnn.modeling import NMS, BoxRefiner, PostProcessor, SoftNMS
from relation_rcnn.outputs.console import messages
from relation_rcnn.seeding import seeded
from relation_rcnn.upgrading.frozen_detector import (
    THRESHOLD,
    CachedPredictions,
    FrozenDetector,
    View,
    detections_in,
    random_views,
)
from relation_rcnn.upgrading.validator import Validator

from . import related_refiner
from .detectors import Detectors, parse_arguments
from .timing import header, row

DATASETS = ["aquarium", "voc5", "bccd"]
COLUMNS = {name: (name, "stock") for name in DATASETS} | {"voc5, R50-FPN": ("voc5", "r50")}
BASELINE = "Best NMS"
Rows = dict[str, dict[str, float]]  # each method's measurements


class Trial:
    """One detector on a dataset's tuning and test images."""

    def __init__(self, detectors: Detectors, name: str, loaded: Loaded) -> None:
        self.cfg, self.detector = loaded.cfg, FrozenDetector(*loaded)
        self.tuning = Validator(self.detector, detectors.split(name, "val"))
        self.test = Evaluator(self.cfg, detectors.split(name, "test"), loaded.class_names)

    def caches(self, *refiners: BoxRefiner | None) -> list[list[CachedPredictions]]:
        """The test images' predictions behind each refiner, from one run of the detector."""
        caches: list[list[CachedPredictions]] = [[] for _ in refiners]
        views = [View(record) for record in self.test.split.records]
        for image, features in self.detector.outputs(views, "Testing", refine=False):
            predictions = image.predictions
            predictions = predictions.take(predictions.scores.amax(dim=1) > THRESHOLD)
            for cache, refiner in zip(caches, refiners):
                image = image._replace(predictions=predictions)
                with self.detector.backend.context():
                    if refiner is not None:
                        image = image._replace(predictions=refiner(predictions, features))
                cache.append(image)
        return caches

    def best(self, build: Callable[..., PostProcessor], refiner: BoxRefiner | None = None) -> Any:
        """NMS or Soft-NMS, with the setting that has the best AP on the tuning images."""
        settings: list[dict[str, float]] = (
            [{"iou_threshold": value} for value in (0.4, 0.5, 0.55, 0.6, 0.65, 0.7)]
            if build is NMS
            else [{"sigma": value} for value in (0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1.0)]
        )
        options = [build(self.cfg, **setting) for setting in settings]
        return max(options, key=lambda option: box_ap(self.tuning(refiner, option)))

    def measure(self, cache: list[CachedPredictions], method: PostProcessor) -> dict[str, float]:
        """The evaluator's AP and AP50, and F1 at score 0.5."""
        results = score(self.test, detections_in(cache, method, self.cfg))["bbox"]
        f1 = float(counts_at(self.test.matches(), 0.5).total().f1)
        return {"AP": results["AP"], "AP50": results["AP50"], "F1": f1}


def as_upgraded(detectors: Detectors, name: str, loaded: Loaded) -> dict[str, float]:
    trial, heads = Trial(detectors, name, loaded), loaded.model.roi_heads
    return trial.measure(trial.caches(heads.refiner)[0], heads.postprocessor)


def upgraded(detectors: Detectors, name: str, variant: str) -> Rows:
    """The rows that share the stock detector."""
    loaded = detectors.model(name, f"{variant}+upgrade")
    heads = loaded.model.roi_heads
    whole = as_upgraded(detectors, name, loaded)
    heads.proposal_filter.threshold.zero_()  # the other rows keep every proposal
    trial = Trial(detectors, name, loaded)
    if not heads.refiner.fitted:
        raise SystemExit(f"`upgrade` kept no refiner on {name}, so its rows cannot be measured.")
    refiners = {"Refiner, best NMS": heads.refiner}
    if variant == "stock":
        views = random_views(detectors.split(name, "train").records, 400, trial.cfg)
        data = related_refiner.examples(heads.refiner, trial.detector, views)
        add = partial(related_refiner.with_relations, heads.refiner, data)
        refiners["The same with relations among its boxes"] = add(related=True)
        refiners["Their control: the same layers, relations off"] = add(related=False)
    stock, *refined = trial.caches(None, *refiners.values())
    rows = {
        "Stock NMS, at 0.5": trial.measure(stock, NMS(trial.cfg)),
        BASELINE: trial.measure(stock, trial.best(NMS)),
        "Best Soft-NMS": trial.measure(stock, trial.best(SoftNMS)),
        "`upgrade`": whole,
        "`upgrade` with no proposal filter": trial.measure(refined[0], heads.postprocessor),
    }
    if variant == "stock":
        learned = detectors.model(name, "stock+nms").model.roi_heads.postprocessor
        rows["The learned NMS alone"] = trial.measure(stock, learned)
    nms = trial.best(NMS, heads.refiner)
    return rows | {title: trial.measure(cache, nms) for title, cache in zip(refiners, refined)}


def retrained(title: str, detectors: Detectors, name: str, variant: str) -> Rows:
    """The row of another stock detector, with its best NMS."""
    trial = Trial(detectors, name, detectors.model(name, variant))
    return {title: trial.measure(trial.caches(None)[0], trial.best(NMS))}


STUDIES: dict[str, Callable[[Detectors, str, str], Rows]] = {
    "stock": upgraded,
    "r50": upgraded,
    "longer": partial(retrained, "Stock, with the upgrade's time as more steps"),
    "cascade": partial(retrained, "Stock Cascade R-CNN, trained for as many steps"),
}


def study(detectors: Detectors, name: str, variant: str) -> Rows:
    path = detectors.output / name / f"{variant}.json"
    if not path.exists():
        with seeded(0):
            path.write_text(json.dumps(STUDIES[variant](detectors, name, variant), indent=1))
    return json.loads(path.read_text())


def print_tables(columns: dict[str, Rows]) -> None:
    for metric in ("AP", "AP50", "F1"):
        header(metric, *DATASETS, "Mean gain over the best NMS", *list(columns)[len(DATASETS) :])
        for title in columns[DATASETS[0]]:
            cells = [f"{c[title][metric]:.1f}" if title in c else "" for c in columns.values()]
            gains = [columns[n][title][metric] - columns[n][BASELINE][metric] for n in DATASETS]
            cells.insert(len(DATASETS), f"{np.mean(gains):+.1f}")
            row(title, *cells)


def plot(columns: dict[str, Rows], path: Path) -> None:
    titles = list(columns[DATASETS[0]])
    figure = Figure(figsize=(12, 3.6), layout="constrained")
    for axes, name in zip(np.ravel(figure.subplots(1, len(columns), sharey=True)), columns):
        rows = columns[name]
        for index, title in enumerate(titles):
            if title in rows:
                color = "C1" if title == "`upgrade`" else "C0"
                axes.barh(index, rows[title]["AP"] - rows[BASELINE]["AP"], color=color)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set(title=name, xlabel="AP over the best NMS", ylim=(len(titles) - 0.4, -0.6))
        axes.set_yticks(range(len(titles)), [title.replace("`", "") for title in titles])
    figure.savefig(path, dpi=100)


def main() -> None:
    detectors = parse_arguments(__doc__)
    with messages():
        columns = {title: study(detectors, *subject) for title, subject in COLUMNS.items()}
        for name in DATASETS:
            columns[name] |= study(detectors, name, "longer") | study(detectors, name, "cascade")
    print(f"\nEvery method keeps final scores above {THRESHOLD}.")
    print_tables(columns)
    plot(columns, detectors.output / "accuracy.png")


if __name__ == "__main__":
    main()
