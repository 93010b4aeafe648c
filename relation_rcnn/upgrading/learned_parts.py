"""Fitting each learned part to a frozen detector in turn, and keeping what gains."""

import copy
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial

from detectron2.config import CfgNode
from detectron2.modeling import GeneralizedRCNN

from ..data.named_splits import Photos, Split
from ..evaluation.evaluator import Results, box_ap, summary
from ..modeling import BoxRefiner, LearnedNMS, PostProcessor, SoftNMS
from ..modeling.roi_heads import feature_dim
from .filter_fitting import filtered, highest_threshold
from .frozen_detector import THRESHOLD, FrozenDetector, View, postprocessed, random_views
from .nms_fitting import fit_learned_nms, with_rivals
from .refiner_fitting import fit_refiner, fit_step_size
from .validator import Validator, without_classes

logger = logging.getLogger(__name__)

MAX_STEPS, STEPS_AN_IMAGE = 1000, 4  # for each part
REFINER_VIEWS, NMS_VIEWS = 0.8, 0.5  # for each step
MAX_VIEWS_OF_AN_IMAGE = 6
STEP_SIZE_VIEWS = 100  # validation images, at most
FILTER_HALVINGS, FILTER_TOLERANCE = 5, 0.2  # the second in AP, which any change moves by as much
SLACK = 0.1  # in AP: how much more a threshold may lose on cached predictions, which only estimate


@dataclass
class Parts:
    """A model's refiner and post-processor, and how they were chosen.

    Attributes:
        filter_threshold: the proposal filter's, or None if the model has none.
        results: the validation results "before" and "after", and those of each part tried:
            "refiner", then "fitted" and "unfitted" for the learned NMS, then "filter", unless
            the cached predictions ruled out every threshold.
        kept: the names of those tried that are in "after".
    """

    refiner: BoxRefiner | None
    postprocessor: PostProcessor
    filter_threshold: float | None = None
    results: dict[str, Results] = field(default_factory=dict)
    kept: set[str] = field(default_factory=set)


class PartFitter:
    """Fits new parts to a model, which it leaves as it is.

    Args:
        model: a `GeneralizedRCNN` with relation ROI heads.
        train: the splits to fit on.
        validation: the split that decides which parts are kept. With none, all are.
        trained: the photos that the model was trained on.
        steps: of fitting, for each part. Default: by the number of images.

    Attributes:
        parts: the best so far, at first the model's own.
    """

    def __init__(
        self,
        cfg: CfgNode,
        model: GeneralizedRCNN,
        class_names: list[str],
        train: list[Split],
        validation: Split | None,
        trained: Photos = frozenset(),
        steps: int | None = None,
    ) -> None:
        self.cfg = cfg.clone()
        self.cfg.defrost()
        self.cfg.TEST.AUG.ENABLED = False
        self.detector = FrozenDetector(self.cfg, model, class_names)
        self.validate = Validator(self.detector, validation, trained) if validation else None
        self.records = [r for split in train for r in split.with_classes(class_names).records]
        self.steps = steps or default_steps(len(self.records))
        self._unlabelled = list(set.intersection(*(set(s.lacks(class_names)) for s in train)))
        self._feature_dim = feature_dim(model.roi_heads.stages[-1].head)
        heads = model.roi_heads
        self.parts = Parts(heads.refiner, heads.postprocessor)
        if heads.proposal_filter is not None:
            self.parts.filter_threshold = float(heads.proposal_filter.threshold)
        if self.validate:
            before = self.validate(self.parts.refiner, self.parts.postprocessor)
            self.parts.results = {"before": before, "after": before}
            self._as_given = self.validate(self.parts.refiner, self.parts.postprocessor, None)
        self._refiner = self.parts.refiner  # behind which the learned NMS is fitted

    def fit_refiner(self) -> None:
        """Fit a copy of the model's refiner, and keep it if it gains."""
        refiner = copy.deepcopy(self.parts.refiner)
        assert refiner is not None
        fit_refiner(refiner, self.detector, self._views(REFINER_VIEWS), self.steps)
        if not refiner.fitted:
            return
        if self.validate:
            views = self.validate.views
            fit_step_size(refiner, self.detector, views[:: math.ceil(len(views) / STEP_SIZE_VIEWS)])
        kept = self._offer("refiner", refiner, self.parts.postprocessor)
        # A learned NMS that was fitted without it can hide its gain, until that is fitted again.
        if kept or self._gains_under_soft_nms(refiner):
            self._refiner = refiner

    def fit_learned_nms(self) -> None:
        """Fit a copy of the model's learned NMS, or of the portable one, behind the refiner.

        The copy is kept if it gains. Otherwise the unfitted one is calibrated and tried.
        """
        start = self.parts.postprocessor
        if not isinstance(start, LearnedNMS):
            start = LearnedNMS(self.cfg, feature_dim=self._feature_dim).to(self.cfg.MODEL.DEVICE)
        refiner = self._refiner
        self.detector.use_refiner(refiner)
        cache = self.detector.cache(self._views(NMS_VIEWS), "Detecting")
        cache = list(without_classes(cache, self._unlabelled))
        fitted = self._calibrated(fit_learned_nms(start, cache, self.steps))
        if self._offer("fitted", refiner, fitted):
            return
        stays = start is self.parts.postprocessor
        if self.parts.kept or not stays:  # behind a new refiner, its old calibration is wrong
            unfitted = self._calibrated(with_rivals(start, cache))
            self._offer("unfitted", refiner, unfitted, to_beat="before" if stays else "after")

    def fit_filter(self) -> None:
        """Fit the proposal filter last, if there is one and there are validation images.

        The estimated threshold is halved, and in the end 0 is tried, until no task loses more than
        FILTER_TOLERANCE to the filter and the model is still as good as the one that was given.
        Where cached predictions suffice, the detector runs only for thresholds that pass there.
        """
        parts, validate = self.parts, self.validate
        if validate is None or parts.filter_threshold is None:
            return
        score = partial(validate, parts.refiner, parts.postprocessor)
        validate.use_filter(0.0)
        highest = highest_threshold(
            (image.predictions, postprocessed(image, parts.postprocessor, self.cfg))
            for image in validate.predictions(parts.refiner)
        )
        thresholds = [highest / 2**count for count in range(FILTER_HALVINGS + 1) if highest]
        if parts.filter_threshold:
            thresholds.append(0.0)
        if not thresholds:
            return
        cache = validate.whole_cache(parts.refiner)
        given = {THRESHOLD: parts.results["before"], None: self._as_given}
        unfiltered = {lowest: score(lowest) for lowest in given}

        def holds(results: Callable[[float | None], Results], slack: float = 0.0) -> bool:
            """Whether the AP holds, with every score kept and with the model's own threshold."""
            for lowest in given:
                found = results(lowest)
                if _loses(found, unfiltered[lowest], FILTER_TOLERANCE + slack):
                    return False
                if _loses(found, given[lowest], slack):
                    return False
            return True

        def estimate(threshold: float, lowest: float | None) -> Results:
            return validate.on_cache(filtered(cache or [], threshold), parts.postprocessor, lowest)

        for threshold in thresholds:
            if cache and threshold and not holds(partial(estimate, threshold), SLACK):
                continue
            validate.use_filter(threshold)
            scored = lru_cache(score) if threshold else unfiltered.__getitem__
            parts.results["filter"] = scored(THRESHOLD)
            if holds(scored):
                parts.results["after"], parts.filter_threshold = scored(THRESHOLD), threshold
                parts.kept.add("filter")
                return
        validate.use_filter(parts.filter_threshold)

    def _calibrated(self, postprocessor: LearnedNMS) -> LearnedNMS:
        if self.validate:
            self.validate.calibrate(self._refiner, postprocessor)
        return postprocessor

    def _gains_under_soft_nms(self, refiner: BoxRefiner) -> bool:
        assert self.validate is not None
        new, old = (self.validate(each, SoftNMS(self.cfg)) for each in (refiner, self._refiner))
        return box_ap(new) > box_ap(old)

    def _views(self, share: float) -> list[View]:
        count = min(max(round(share * self.steps), 1), MAX_VIEWS_OF_AN_IMAGE * len(self.records))
        return random_views(self.records, count, self.cfg)

    def _offer(
        self,
        name: str,
        refiner: BoxRefiner | None,
        postprocessor: PostProcessor,
        to_beat: str = "after",
    ) -> bool:
        """Keep these if box AP beats `to_beat`, and at the model's threshold no task loses AP."""
        parts = self.parts
        if self.validate:
            found = parts.results[name] = self.validate(refiner, postprocessor)
            if box_ap(found) <= box_ap(parts.results[to_beat]):
                return False
            if _loses(self.validate(refiner, postprocessor, None), self._as_given):
                return False
            parts.results["after"] = found
        parts.kept |= {name} if refiner is parts.refiner else {name, "refiner"}
        parts.refiner, parts.postprocessor = refiner, postprocessor
        return True


def _loses(results: Results, other: Results, tolerance: float = 0.0) -> bool:
    return any(results[task]["AP"] < scores["AP"] - tolerance for task, scores in other.items())


def default_steps(num_images: int) -> int:
    return min(MAX_STEPS, STEPS_AN_IMAGE * num_images)


def log_choice(parts: Parts) -> None:
    """Say which parts were kept, with the validation results of each."""
    titles = {
        "refiner": "the refiner",
        "fitted": "the fitted learned NMS",
        "unfitted": "the learned NMS, only calibrated",
        "filter": "a new threshold for the proposal filter",
    }
    if parts.filter_threshold == 0:
        del titles["filter"]
    for name, title in titles.items():
        verdict = "Kept" if name in parts.kept else "No gain from"
        if name in parts.results:
            logger.info("%s %s: %s", verdict, title, summary(parts.results[name]))
        elif name in parts.kept:
            logger.info("Kept %s, with no validation images to check it on.", title)
    if parts.filter_threshold == 0:
        logger.info("The proposal filter keeps every proposal: no threshold was shown to be safe.")
