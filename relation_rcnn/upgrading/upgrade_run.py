"""A whole `upgrade` run: fit a learned NMS to a frozen detector, and keep it only if it gains."""

import copy
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN

from ..checkpoints.building import load_model
from ..checkpoints.format import write_checkpoint
from ..checkpoints.settings import Settings
from ..data.named_splits import Datasets, Split
from ..errors import InputError
from ..evaluation.eval_run import names_for
from ..evaluation.evaluator import Evaluator, Results, score, score_detector, summary
from ..inference.detector import Detector
from ..inference.torch_backend import TorchBackend
from ..modeling import LearnedNMS, PostProcessor, SoftNMS
from ..outputs.run_folder import refuse_earlier_run
from ..outputs.writing import write_json
from .cache import CachedPredictions, cache_predictions, detections_in
from .fitting import fit_to_detector, views_of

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
    settings = Settings.for_weights(config_file, weights, opts)
    cfg, checkpoint = settings.cfg, settings.checkpoint
    output = Path(cfg.OUTPUT_DIR)
    refuse_earlier_run(output)
    _use_relation_heads(cfg, has_learned_nms=bool(checkpoint and checkpoint.has_learned_nms))
    datasets = Datasets(cfg)
    train, validation = datasets.train(boxes_only=True), datasets.test()
    if not validation or not validation[0].objects:
        raise InputError("upgrade needs labelled validation images, to show that it gains.")
    settings.fit_to_crowds(max(s.most_objects for s in train + validation))
    names = class_names or names_for(checkpoint, train[0])
    cfg, model, names = load_model(settings, names)

    validate = _Validator(cfg, model, names, validation[0])
    results = {
        "before": validate(model.roi_heads.postprocessor),
        "soft_nms": validate(SoftNMS(cfg)),
    }
    start = model.roi_heads.postprocessor
    if not isinstance(start, LearnedNMS):
        start = LearnedNMS(cfg).to(cfg.MODEL.DEVICE)
    cache = _training_cache(validate, train, names, start.candidate_threshold, max(cfg.SEED, 0))
    fitted = fit_to_detector(start, cache, steps=steps, seed=max(cfg.SEED, 0))

    kept = first_that_gains({"fitted": fitted, "unfitted": start}, validate, results)
    if kept is not None:
        model.roi_heads.postprocessor, cfg.MODEL.POSTPROCESSOR.NAME = kept, "LearnedNMS"
    write_checkpoint(output / "model_final.pth", model.state_dict(), cfg, names)
    write_json(output / "results.json", results["after"])
    write_json(output / "upgrade.json", results)
    _report(results, validate, output)


def first_that_gains(
    candidates: dict[str, LearnedNMS],
    validate: Callable[[PostProcessor], Results],
    results: dict[str, Results],
) -> LearnedNMS | None:
    """The first that is better than `results["before"]` at boxes and no worse at any other task.

    Adds each one tried to `results`, and the outcome as "after".
    """
    before = results["after"] = results["before"]
    for name, candidate in candidates.items():
        after = results[name] = validate(candidate)
        no_loss = not any(after[task]["AP"] < before[task]["AP"] for task in before)
        if no_loss and after["bbox"]["AP"] > before["bbox"]["AP"]:
            results["after"] = after
            return candidate
    return None


class _Validator:
    """Scores post-processors behind one detector, on the validation images."""

    def __init__(
        self, cfg: CfgNode, model: GeneralizedRCNN, names: list[str], split: Split
    ) -> None:
        self.evaluator = Evaluator(cfg, split, names)
        self.detector = Detector.from_model(cfg, copy.deepcopy(model), names)
        assert isinstance(self.detector.backend, TorchBackend)
        self.backend = self.detector.backend
        self.images = len(split.records)
        self.cache = None
        if not (cfg.MODEL.MASK_ON or cfg.MODEL.KEYPOINT_ON):  # boxes need the detector only once
            options = cfg.MODEL.POSTPROCESSOR.LEARNED_NMS
            floor = min(options.CANDIDATE_THRESH, cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST)
            cache = cache_predictions(self.backend, self.evaluator.split.records, floor)
            self.cache = cache if len(cache) == self.images else None

    def __call__(self, postprocessor: PostProcessor) -> Results:
        if self.cache is not None:
            return score(self.evaluator, detections_in(self.cache, postprocessor.eval()))
        self.backend.model.roi_heads.postprocessor = postprocessor.eval()
        return score_detector(self.evaluator, self.detector, self.evaluator.split)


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


def _training_cache(
    validate: _Validator, splits: list[Split], names: list[str], floor: float, seed: int
) -> list[CachedPredictions]:
    rng = np.random.default_rng(seed)
    records = [record for split in splits for record in split.with_classes(names).records]
    cache = cache_predictions(validate.backend, views_of(records, rng), floor, rng)
    labelled = {name for split in splits for name in split.classes}
    unlabelled = [index for index, name in enumerate(names) if name not in labelled]
    for image in cache:  # the data cannot say whether these detections are right
        image.predictions.scores[:, unlabelled] = 0
    return cache


def _report(results: dict[str, Results], validate: _Validator, output: Path) -> None:
    logger.info("On %d validation images that it was not fitted on:", validate.images)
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
