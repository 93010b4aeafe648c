"""Remake the accuracy tables and their plot: python -m benchmarks.accuracy --data DIR

It trains what is missing, which takes about two hours on two CPU cores, and resumes.
"""

import json
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure

from relation_rcnn.evaluation.evaluator import Evaluator, Results, box_ap, score
from relation_rcnn.evaluation.plots import SCORE, confusion_matrix
from relation_rcnn.modeling import NMS, LearnedNMS, PostProcessor, SoftNMS
from relation_rcnn.outputs.console import messages
from relation_rcnn.upgrading.cache import CachedPredictions, detections_in
from relation_rcnn.upgrading.fitting import fit, fit_to_detector
from relation_rcnn.upgrading.upgrade_run import first_that_gains

from .detectors import STEPS, THRESHOLD, Workshop, parse_arguments
from .portable import material, train_portable
from .timing import header, row

DATASETS, END_TO_END, SEEDS = ["aquarium", "voc5", "bccd"], ["aquarium", "voc5"], range(3)
VARIANTS = {"relation": "Both parts from the first step", "late": "Both parts for the last steps"}
PAPER = {
    "dim": 128,
    "num_relations": 16,
    "key_dim": 64,
    "geometry": "relative",
    "rank": "rank",
    "safe_start": False,
}
BASELINE = "Best NMS"
Runs = dict[str, list[dict[str, Any]]]  # each method's measurements, one for each seed


def measure(
    evaluator: Evaluator, scenes: list[CachedPredictions], method: PostProcessor
) -> dict[str, Any]:
    """The evaluator's AP and AP50, recall, and F1 at score 0.5."""
    results = score(evaluator, detections_in(scenes, method.eval()))["bbox"]
    sure = {
        k: [d for d in found if d["score"] >= SCORE] for k, found in evaluator.detections.items()
    }
    matrix = confusion_matrix(evaluator.split.records, sure, len(evaluator.split.classes))
    f1 = 200 * np.trace(matrix) / (matrix[:-1].sum() + matrix[:, :-1].sum())
    recall = 100 * (evaluator.curves["bbox"][0, 1:, :, 0, -1] > 0).mean()
    return {"AP": results["AP"], "AP50": results["AP50"], "F1": f1, "recall": recall}


def study(workshop: Workshop, name: str) -> Runs:
    cfg = workshop.model(name).cfg
    views = workshop.scenes(name, "train")
    tuning, test = (
        (workshop.evaluator(name, s), workshop.scenes(name, s)) for s in ("val", "test")
    )
    learned = partial(LearnedNMS, cfg, pretrained=False)
    runs: Runs = defaultdict(list)

    def add(
        title: str, method: PostProcessor, scenes: list[CachedPredictions] = test[1], **notes: Any
    ) -> None:
        runs[title].append(measure(test[0], scenes, method.to(cfg.MODEL.DEVICE)) | notes)
        print(name, title, runs[title][-1], flush=True)

    def judge(method: PostProcessor) -> Results:
        return score(tuning[0], detections_in(tuning[1], method.eval()))

    def tuned(title: str, build: Any, key: str, values: list[float]) -> None:
        best = max(values, key=lambda value: box_ap(judge(build(cfg, **{key: value}))))
        add(title, build(cfg, **{key: best}), setting=best)

    add("Stock NMS, at 0.5", NMS(cfg))
    tuned(BASELINE, NMS, "iou_threshold", [0.3, 0.4, 0.5, 0.55, 0.6, 0.65, 0.7, 0.8])
    tuned("Best Soft-NMS", SoftNMS, "sigma", [0.1, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1.0, 1.3])
    add("Safe start, untrained", learned())

    others = [scene for other in STEPS if other != name for scene in material(workshop, other)]
    for seed in SEEDS:
        portable = learned().to(cfg.MODEL.DEVICE)
        portable.load_state_dict(train_portable(others, seed), strict=False)
        add("Portable, this dataset left out", portable)
        fitted = fit_to_detector(portable, views, seed=seed)
        candidates = {"fitted": fitted, "unfitted": portable}
        add(
            "`upgrade`",
            first_that_gains(candidates, judge, {"before": judge(NMS(cfg))}) or NMS(cfg),
        )
        if name in DATASETS:
            torch.manual_seed(seed)
            paper = learned(**PAPER, candidates_per_class=100, positive_weight=4.0, calibrate=False)
            paper.to(cfg.MODEL.DEVICE)
            fit(
                paper,
                [*paper.parameters()],
                views,
                steps=1000,
                learning_rate=1e-3,
                batch_size=1,
                seed=seed,
            )
            add("The paper's network", paper)

    for variant, title in VARIANTS.items() if name in END_TO_END else ():
        scenes = workshop.scenes(name, "test", variant)
        add(title, workshop.model(name, variant).model.roi_heads.postprocessor, scenes)
        add(f"{title}, run with NMS", NMS(cfg, iou_threshold=runs[BASELINE][0]["setting"]), scenes)
    return runs


def cell(runs: list[dict[str, Any]] | None, metric: str) -> str:
    values = [run[metric] for run in runs or []]
    if len(values) > 1:
        return f"{np.mean(values):.1f} ({min(values):.1f} to {max(values):.1f})"
    return f"{values[0]:.1f}" if values else ""


def gain(runs: Runs, title: str) -> list[float]:
    return [run["AP"] - runs[BASELINE][0]["AP"] for run in runs.get(title, [])]


def print_tables(studies: dict[str, Runs]) -> None:
    titles = list(studies[DATASETS[0]])
    header("AP", *DATASETS, f"Mean gain over the {BASELINE[0].lower()}{BASELINE[1:]}")
    for title in titles:
        mean = np.mean([np.mean(g) for name in DATASETS if (g := gain(studies[name], title))])
        row(title, *(cell(studies[name].get(title), "AP") for name in DATASETS), f"{mean:+.2f}")
    for heading, metric in ("AP50", "AP50"), ("F1 at score 0.5", "F1"):
        header(heading, *DATASETS)
        for title in titles:
            row(title, *(cell(studies[name].get(title), metric) for name in DATASETS))
    header("Crowds", "AP", "AP50", "Recall at IoU 0.5")
    for title, runs in studies["crowds"].items():
        row(title, *(cell(runs, metric) for metric in ("AP", "AP50", "recall")))


def plot(studies: dict[str, Runs], path: Path) -> None:
    titles = list(studies[DATASETS[0]])
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, name in zip(np.ravel(figure.subplots(1, len(DATASETS), sharey=True)), DATASETS):
        for index, title in enumerate(titles):
            if values := gain(studies[name], title):
                axes.barh(index, np.mean(values), color="C0" if np.mean(values) > 0 else "C3")
                axes.plot(values, [index] * len(values), "k.", markersize=4)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set(title=name, xlabel="AP over the best NMS", ylim=(len(titles) - 0.4, -0.6))
        axes.set_yticks(range(len(titles)), [title.replace("`", "") for title in titles])
    figure.savefig(path, dpi=100)


def main() -> None:
    workshop = parse_arguments(__doc__)
    studies = {}
    with messages():
        for name in STEPS:
            path = workshop.output / f"{name}.json"
            if not path.exists():
                path.write_text(json.dumps(study(workshop, name), indent=1))
            studies[name] = json.loads(path.read_text())
    print(f"\nEvery method keeps final scores above {THRESHOLD}.")
    print_tables(studies)
    plot(studies, workshop.output / "accuracy.png")


if __name__ == "__main__":
    main()
