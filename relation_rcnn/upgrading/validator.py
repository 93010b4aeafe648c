"""Scoring a frozen detector with other refiners and post-processors, on held-out images."""

import copy
import math
from collections.abc import Iterable, Iterator

from ..data.named_splits import Photos, Split
from ..evaluation.evaluator import Evaluator, Results, score, score_detector
from ..inference.tiles.windows import random_window
from ..modeling import BoxRefiner, LearnedNMS, PostProcessor
from .frozen_detector import THRESHOLD, CachedPredictions, FrozenDetector, View, detections_in

WINDOWS = 100  # to calibrate a model that detects on tiles, if the images hold that many objects


class Validator:
    """Scores post-processors behind `detector` on a split, in this process alone.

    Args:
        trained: the photos that the model was trained on.
    """

    def __init__(self, detector: FrozenDetector, split: Split, trained: Photos = frozenset()):
        self._detector, self._cfg = detector, detector.cfg
        names = detector.detector.class_names
        self.evaluator = Evaluator(self._cfg, split, names, trained=trained, distributed=False)
        records = split.with_classes(names).records
        self._tiled = self._cfg.INPUT.TILE.ENABLED
        if self._tiled:  # these serve to calibrate; the scores are of whole images
            rounds = min(math.ceil(WINDOWS / len(records)), split.most_objects or 1)
            records = [random_window(r, self._cfg.INPUT) for r in records * rounds]
        self.views = [View(record) for record in records]
        self._unlabelled = split.lacks(names)
        self._caches: dict[BoxRefiner | None, list[CachedPredictions]] = {}

    def __call__(
        self,
        refiner: BoxRefiner | None,
        postprocessor: PostProcessor,
        threshold: float | None = THRESHOLD,
    ) -> Results:
        """The evaluator's dictionary, for final scores above `threshold` (None: its own)."""
        if cache := self.whole_cache(refiner):
            return self.on_cache(cache, postprocessor, threshold)
        self._detector.use_refiner(refiner)
        self._detector.use_postprocessor(_keeping(postprocessor, threshold))
        return score_detector(self.evaluator, self._detector.detector, self.evaluator.split)

    def on_cache(
        self,
        cache: Iterable[CachedPredictions],
        postprocessor: PostProcessor,
        threshold: float | None = THRESHOLD,
    ) -> Results:
        """The same dictionary, from each image's predictions in `cache`."""
        found = detections_in(cache, _keeping(postprocessor, threshold), self._cfg)
        return score(self.evaluator, found)

    def whole_cache(self, refiner: BoxRefiner | None) -> list[CachedPredictions] | None:
        """As `predictions`, or None if scoring needs more: masks, keypoints, tiles or images."""
        if self._cfg.MODEL.MASK_ON or self._cfg.MODEL.KEYPOINT_ON or self._tiled:
            return None
        cache = self.predictions(refiner)
        return cache if len(cache) == len(self.views) else None

    def predictions(self, refiner: BoxRefiner | None) -> list[CachedPredictions]:
        """The cached predictions behind this refiner. The detector runs once for each refiner."""
        if refiner not in self._caches:
            self._caches = {k: v for k, v in self._caches.items() if len(v) == len(self.views)}
            self._detector.use_refiner(refiner)
            self._caches[refiner] = self._detector.cache(self.views, "Validating")
        return self._caches[refiner]

    def use_filter(self, threshold: float) -> None:
        """From now on, score behind a proposal filter with this threshold."""
        if self._detector.use_filter(threshold):
            self._caches.clear()

    def calibrate(self, refiner: BoxRefiner | None, postprocessor: LearnedNMS) -> None:
        """Fit its confidences to these images: two numbers."""
        cache = list(without_classes(self.predictions(refiner), self._unlabelled))
        postprocessor.calibrate([i.predictions for i in cache], [i.target for i in cache])


def _keeping(postprocessor: PostProcessor, threshold: float | None) -> PostProcessor:
    """A copy that keeps the final scores above `threshold`, or above its own if that is None."""
    postprocessor = copy.deepcopy(postprocessor)
    if threshold is not None:
        postprocessor.score_threshold = threshold
    return postprocessor


def without_classes(
    cache: list[CachedPredictions], classes: list[int]
) -> Iterator[CachedPredictions]:
    """With no score for these classes, of which the data cannot say whether they are right."""
    for image in cache:
        scores = image.predictions.scores.clone()
        scores[:, classes] = 0
        yield image._replace(predictions=image.predictions._replace(scores=scores))
