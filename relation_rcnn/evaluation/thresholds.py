"""Precision, recall and F1 at a confidence threshold, and the choice of that threshold."""

from numbers import Real
from typing import Literal, NamedTuple

import numpy as np

from ..errors import InputError
from .matching import Matches

STEPS = np.arange(1, 100) / 100  # the thresholds that are tried


class Counts(NamedTuple):
    """Arrays of one shape, with the classes last. Rates run to 100, and are NaN for 0 of 0."""

    hits: np.ndarray
    false_boxes: np.ndarray
    misses: np.ndarray

    def total(self) -> "Counts":
        """All classes pooled."""
        return Counts(*(count.sum(axis=-1) for count in self))

    @property
    def precision(self) -> np.ndarray:
        return _percent(self.hits, self.false_boxes)

    @property
    def recall(self) -> np.ndarray:
        return _percent(self.hits, self.misses)

    @property
    def f1(self) -> np.ndarray:
        return _percent(2 * self.hits, self.false_boxes + self.misses)


class Threshold(NamedTuple):
    """The lowest score that the reports count as a detection, and where it comes from.

    Attributes:
        chosen_on: the label of the validation split, if that chose it.
    """

    value: float
    chosen_by: Literal["validation", "user", "default"]
    chosen_on: str | None = None

    @classmethod
    def given(cls, value: float) -> "Threshold":
        """The user's own."""
        if not (isinstance(value, Real) and 0 <= value <= 1):
            raise InputError(f"--confidence-threshold is {value!r}; use 0 to 1.")
        return cls(float(value), "user")

    def reason(self, scored: str) -> str:
        """Why the report on the split with the label `scored` uses this value."""
        if self.chosen_by == "user":
            return "set by --confidence-threshold"
        if self.chosen_by == "default":
            return "the default, since there was no validation split with hits to choose it on"
        images = "these same images" if self.chosen_on == scored else "the validation images"
        return f"chosen for the best F1 on {self.chosen_on}, {images}"


DEFAULT = Threshold(0.5, "default")


def counts_at(matches: Matches, threshold: float) -> Counts:
    """Each class's counts among the detections that score `threshold` or more."""
    kept, classes = matches.above(threshold), len(matches.split.classes)
    labels = kept.detections["label"]
    hits, false_boxes, objects = (
        np.bincount(part, minlength=classes)
        for part in (labels[kept.hit], labels[~kept.hit], kept.objects["label"])
    )
    return Counts(hits, false_boxes, objects - hits)


def sweep(matches: Matches, lowest: float) -> tuple[np.ndarray, Counts]:
    """The thresholds from `lowest` up, and the counts at them, as (thresholds, classes).

    Args:
        lowest: the score under which the model gave no detections, so that nothing is known.
    """
    steps = STEPS[min(lowest, STEPS[-1]) <= STEPS]
    return steps, Counts(*map(np.stack, zip(*(counts_at(matches, step) for step in steps))))


def best_threshold(validation: Matches, lowest: float) -> Threshold:
    """The threshold with the best F1 over all classes; among equals, the middle one."""
    steps, counts = sweep(validation, lowest)
    if not counts.hits.any():
        return DEFAULT
    f1 = counts.total().f1
    best = steps[f1 == f1.max()]
    return Threshold(float(best[len(best) // 2]), "validation", validation.split.label)


def _percent(part: np.ndarray, rest: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return 100 * part / (part + rest)
