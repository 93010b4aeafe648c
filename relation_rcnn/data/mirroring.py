"""Whether a mirrored image keeps its labels, judged by their names and by their places."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations
from statistics import fmean
from typing import NamedTuple

from detectron2.structures import BoxMode

from .dataset import Record
from .named_splits import Split
from .sides import opposites

logger = logging.getLogger(__name__)

MAX_SCENES, MAX_LABELS_IN_A_SCENE = 2000, 64  # that are looked at
AGREEMENT = 0.9  # the share of scenes in which two labels must keep their order
MIN_SCENES, MANY_PAIRS, FALSE_DISCOVERY_RATE = 3, 10, 0.02
# An order among few of the labels must have almost no exception. Otherwise it is a habit, as a
# mouse to the right of a keyboard is, which should not stop all of COCO's mirroring.
FEW_LABELS, AGREEMENT_OF_FEW = 0.05, 0.98
_MIDDLE = -1  # the middle of a scene, as if it were one more label

Pair = tuple[int, int]  # two labels, from left to right
Scene = dict[int, tuple[float, float]]  # each label's x from the scene's middle, and its width


class Mirroring(NamedTuple):
    """
    Attributes:
        allowed: whether a mirrored image can be given true labels.
        classes: each class's index in a mirrored image; empty if each keeps its own.
        reason: why it is not allowed, or which classes swap.
    """

    allowed: bool = True
    classes: tuple[int, ...] = ()
    reason: str = ""


def find_mirroring(
    class_names: list[str], splits: Sequence[Split] = (), *, keypoints: bool = False
) -> Mirroring:
    """How these classes may be mirrored; with `keypoints`, the splits' keypoints count too."""
    partners = opposites(class_names)
    if None in partners:
        name = class_names[partners.index(None)]
        return Mirroring(False, (), f"the class {name} names a side, and has no clear opposite")
    mirrored = [index for index in partners if index is not None]
    pairs = [f"{class_names[a]} with {class_names[b]}" for a, b in enumerate(mirrored) if a < b]
    classes = tuple(mirrored) if pairs else ()

    records = [record for split in splits for record in split.with_classes(class_names).records]
    if order := _fixed_order(map(_boxes_scene, _sample(records)), mirrored, class_names):
        left, right = order
        reason = f"the classes differ by side ({left} lies to the left of {right})"
        return Mirroring(False, classes, reason)
    for split in splits if keypoints else ():
        if reason := _against_keypoints(split):
            return Mirroring(False, classes, reason)
    return Mirroring(True, classes, ", ".join(pairs))


def _against_keypoints(split: Split) -> str:
    """Why the split's keypoints cannot be mirrored, or nothing if they can."""
    names = split.keypoint_names or []
    if len(names) < 2:
        return ""
    if not split.keypoint_flips:
        return "the data does not say which keypoints swap sides"
    swaps = dict(split.keypoint_flips) | {right: left for left, right in split.keypoint_flips}
    mirrored = [names.index(swaps.get(name, name)) for name in names]
    objects = _sample([box for box in split.objects if "keypoints" in box])
    if order := _fixed_order(map(_keypoints_scene, objects), mirrored, names):
        left, right = order
        return f"the keypoint {left} lies to the left of {right}, and the two do not swap"
    return ""


def _sample(items: list[Record]) -> list[Record]:
    return items[:: math.ceil(len(items) / MAX_SCENES) or 1]


def _span(box: Record) -> tuple[float, float]:
    """The x of a box's middle, and its width."""
    x, _, width, *_ = BoxMode.convert(box["bbox"], BoxMode(box["bbox_mode"]), BoxMode.XYWH_ABS)
    return x + width / 2, width


def _boxes_scene(record: Record) -> Scene:
    spans = defaultdict(list)
    for box in record["annotations"]:
        spans[box["category_id"]].append(_span(box))
    middle = record.get("width", 0) / 2
    return {
        label: (fmean(x for x, _ in own) - middle, fmean(width for _, width in own))
        for label, own in spans.items()
    }


def _keypoints_scene(box: Record) -> Scene:
    middle, width = _span(box)
    points = enumerate(zip(box["keypoints"][::3], box["keypoints"][2::3]))
    return {label: (x - middle, width / 5) for label, (x, visible) in points if visible}


def _orders(scene: Scene) -> Iterator[Pair]:
    """The pairs of labels of which the first is clearly to the left of the second."""
    places = [*list(scene.items())[:MAX_LABELS_IN_A_SCENE], (_MIDDLE, (0.0, 0.0))]
    for (a, (a_x, a_width)), (b, (b_x, b_width)) in permutations(places, 2):
        if b_x - a_x > (a_width + b_width) / 8:
            yield a, b


def _fixed_order(
    scenes: Iterable[Scene], mirrored: Sequence[int], names: Sequence[str]
) -> tuple[str, str] | None:
    """Two labels that keep an order, from left to right, which mirroring would contradict.

    Labels are compared within each scene, so that a row of them may lie anywhere in it. Those that
    seldom share a scene are compared through the side of its middle that they keep to.
    """
    seen: Counter[int] = Counter()
    counts: Counter[Pair] = Counter()
    for scene in scenes:
        seen.update([*scene, _MIDDLE])
        counts.update(_orders(scene))
    partner = dict(enumerate(mirrored)) | {_MIDDLE: _MIDDLE}

    tallies = {}
    for (a, b), count in counts.items():
        image = partner[b], partner[a]  # the pair whose mirror image has this order
        usual = 2 * count >= min(seen[a], seen[b])
        if usual and image != (a, b):
            tallies[a, b] = count, count + counts[image]
    fixed = _beyond_chance(tallies)
    pairs = _between_labels(fixed)
    if pairs and len({label for pair in pairs for label in pair}) < FEW_LABELS * (len(seen) - 1):
        strict = [p for p in fixed if tallies[p][0] >= AGREEMENT_OF_FEW * tallies[p][1]]
        habit, pairs = pairs[0], _between_labels(strict)
        if not pairs:
            message = "%s mostly lies to the left of %s, but not always, so they may be mirrored."
            logger.info(message, names[habit[0]], names[habit[1]])
    return (names[pairs[0][0]], names[pairs[0][1]]) if pairs else None


def _between_labels(orders: list[Pair]) -> list[Pair]:
    """The orders, with those that go through a scene's middle joined into pairs of labels."""
    lefts, rights = [a for a, b in orders if b == _MIDDLE], [b for a, b in orders if a == _MIDDLE]
    pairs = [pair for pair in orders if _MIDDLE not in pair]
    if lefts and rights:
        pairs += [(a, rights[0]) for a in lefts] + [(lefts[0], b) for b in rights]
    return pairs


def _beyond_chance(tallies: dict[Pair, tuple[int, int]]) -> list[Pair]:
    """The orders that hold steadily, surest first. Each tally is its scenes for it, and in all."""
    steady = sorted(
        (_sign_test(count, total), pair)
        for pair, (count, total) in tallies.items()
        if count >= max(AGREEMENT * total, MIN_SCENES)
    )
    tested = sum(total >= MIN_SCENES for _, total in tallies.values())
    if len(steady) >= max(MANY_PAIRS, tested / 2):  # a whole row in order needs few scenes
        return [pair for _, pair in steady]
    passed = (  # the Benjamini-Hochberg procedure
        rank
        for rank, (chance, _) in enumerate(steady, 1)
        if chance <= FALSE_DISCOVERY_RATE * rank / tested
    )
    return [pair for _, pair in steady[: max(passed, default=0)]]


def _sign_test(count: int, total: int) -> float:
    """The chance that either side of a fair coin comes up `count` times or more in `total`."""
    return 2 * sum(math.comb(total, k) for k in range(total - count + 1)) / 2**total
