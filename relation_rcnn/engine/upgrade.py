"""A whole `upgrade` run: fit a learned NMS to a frozen detector, and keep it only if it gains."""

import copy
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN

from ..errors import InputError
from ..modeling import LearnedNMS, PostProcessor, SoftNMS
from .checkpoints import write_checkpoint
from .configs import load_config, overrides
from .crowding import make_room_for_crowds
from .datasets import Datasets, Split
from .detector import Detector
from .evaluation import names_for
from .evaluator import Evaluator, Results, summary
from .files import write_json
from .fitting import fit_to_detector, views_of
from .loading import build_loaded
from .runner import TorchRunner
from .runs import refuse_earlier_run
from .scenes import Scene, collect_scenes, detections_in

logger = logging.getLogger(__name__)

RELATION_HEADS = {
    "StandardROIHeads": "RelationROIHeads",
    "CascadeROIHeads": "RelationCascadeROIHeads",
}


def upgrade(
    config_file: str | None,
    weights: str | None,
    opts: Sequence[Any] = (),
    class_names: list[str] | None = None,
    steps: int | None = None,
) -> None:
    if not (config_file or weights):
        raise InputError("Name the detector to upgrade with --weights.")
    if steps is not None and steps < 1:
        raise InputError(f"--steps is {steps}; it must be above 0.")
    cfg, checkpoint = load_config(config_file, weights, opts)
    output = Path(cfg.OUTPUT_DIR)
    refuse_earlier_run(output)
    _use_relation_heads(cfg, has_learned_nms=bool(checkpoint and checkpoint.has_learned_nms))
    datasets = Datasets(cfg)
    train, validation = datasets.train(boxes_only=True), datasets.test()
    if not validation or not validation[0].objects:
        raise InputError("upgrade needs labelled validation images, to show that it gains.")
    make_room_for_crowds(cfg, overrides(opts), max(s.most_objects for s in train + validation))
    names = class_names or names_for(checkpoint, train[0])
    cfg, model, names = build_loaded(cfg, checkpoint, opts, names)

    judge = _Judge(cfg, model, names, validation[0])
    results = {"before": judge(model.roi_heads.postprocessor), "soft_nms": judge(SoftNMS(cfg))}
    start = model.roi_heads.postprocessor
    if not isinstance(start, LearnedNMS):
        start = LearnedNMS(cfg).to(cfg.MODEL.DEVICE)
    scenes = _training_scenes(judge, train, names, start.candidate_threshold, max(cfg.SEED, 0))
    fitted = fit_to_detector(start, scenes, steps=steps, seed=max(cfg.SEED, 0))

    kept = first_that_gains({"fitted": fitted, "unfitted": start}, judge, results)
    if kept is not None:
        model.roi_heads.postprocessor, cfg.MODEL.POSTPROCESSOR.NAME = kept, "LearnedNMS"
    write_checkpoint(output / "model_final.pth", model.state_dict(), cfg, names)
    write_json(output / "results.json", results["after"])
    write_json(output / "upgrade.json", results)
    _report(results, judge, output)


def first_that_gains(
    candidates: dict[str, LearnedNMS],
    judge: Callable[[PostProcessor], Results],
    results: dict[str, Results],
) -> LearnedNMS | None:
    """The first that is better than `results["before"]` at boxes and no worse at any other task.

    Adds each one tried to `results`, and the outcome as "after".
    """
    before = results["after"] = results["before"]
    for name, candidate in candidates.items():
        after = results[name] = judge(candidate)
        no_loss = not any(after[task]["AP"] < before[task]["AP"] for task in before)
        if no_loss and after["bbox"]["AP"] > before["bbox"]["AP"]:
            results["after"] = after
            return candidate
    return None


class _Judge:
    """Scores post-processors behind one detector, on the validation images."""

    def __init__(
        self, cfg: CfgNode, model: GeneralizedRCNN, names: list[str], split: Split
    ) -> None:
        self.evaluator = Evaluator(cfg, split, names)
        self.detector = Detector.from_model(cfg, copy.deepcopy(model), names)
        assert isinstance(self.detector.runner, TorchRunner)
        self.runner = self.detector.runner
        self.images = len(split.records)
        self.scenes = None
        if not (cfg.MODEL.MASK_ON or cfg.MODEL.KEYPOINT_ON):  # boxes need the detector only once
            options = cfg.MODEL.POSTPROCESSOR.LEARNED_NMS
            floor = min(options.CANDIDATE_THRESH, cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST)
            scenes = collect_scenes(self.runner, self.evaluator.split.records, floor)
            self.scenes = scenes if len(scenes) == self.images else None

    def __call__(self, postprocessor: PostProcessor) -> Results:
        if self.scenes is not None:
            return self.evaluator.score(detections_in(self.scenes, postprocessor.eval()))
        self.runner.model.roi_heads.postprocessor = postprocessor.eval()
        return self.evaluator.score_detector(self.detector)


def _use_relation_heads(cfg: CfgNode, *, has_learned_nms: bool) -> None:
    """Let the post-processor be swapped, while the model stays the one that was given."""
    model = cfg.MODEL
    model.ROI_HEADS.NAME = RELATION_HEADS.get(model.ROI_HEADS.NAME, model.ROI_HEADS.NAME)
    if (
        model.META_ARCHITECTURE != "GeneralizedRCNN"
        or model.ROI_HEADS.NAME not in RELATION_HEADS.values()
    ):
        raise InputError(
            f"upgrade works on a GeneralizedRCNN with {' or '.join(RELATION_HEADS)}, not on "
            f"{model.META_ARCHITECTURE} with {model.ROI_HEADS.NAME}."
        )
    if cfg.TEST.AUG.ENABLED:
        raise InputError("upgrade fits on single views: set TEST.AUG.ENABLED False.")
    if model.POSTPROCESSOR.NAME == "LearnedNMS" and not has_learned_nms:
        model.POSTPROCESSOR.NAME = "NMS"  # stock weights under a relation config


def _training_scenes(
    judge: _Judge, splits: list[Split], names: list[str], floor: float, seed: int
) -> list[Scene]:
    rng = np.random.default_rng(seed)
    records = [record for split in splits for record in split.with_classes(names).records]
    scenes = collect_scenes(judge.runner, views_of(records, rng), floor, rng)
    labelled = {name for split in splits for name in split.classes}
    unlabelled = [index for index, name in enumerate(names) if name not in labelled]
    for scene in scenes:  # the data cannot say whether these detections are right
        scene.predictions.scores[:, unlabelled] = 0
    return scenes


def _report(results: dict[str, Results], judge: _Judge, output: Path) -> None:
    logger.info("On %d validation images that it was not fitted on:", judge.images)
    for key, title in (("before", "Before"), ("soft_nms", "Soft-NMS"), ("after", "After")):
        logger.info("  %-9s %s", title, summary(results[key]))
    if results["after"] is results["before"]:
        logger.info(
            "No gain: the learned NMS reached %s. The model keeps the post-processing it had.",
            summary(results["fitted"]),
        )
    elif "unfitted" in results:
        logger.info("Fitting brought no gain, so the model has the portable learned NMS.")
    else:
        logger.info("The model has the fitted learned NMS.")
    logger.info("Wrote %s", output / "model_final.pth")
