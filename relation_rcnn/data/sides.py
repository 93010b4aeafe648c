"""Which names of classes or keypoints are each other's mirror image."""

import re
from collections import defaultdict
from collections.abc import Sequence

# Each pair is a left and a right. They count as whole words, and the first also within words.
_SIDES = [
    ("left", "right"),
    ("l", "r"),
    ("lt", "rt"),
    ("links", "rechts"),
    ("gauche", "droite"),
    ("izquierda", "derecha"),
    ("izquierdo", "derecho"),
    ("左", "右"),
]
_OTHER_SIDE = dict(_SIDES) | {right: left for left, right in _SIDES}
_ABBREVIATIONS = {"l", "r", "lt", "rt"}  # which may be anything else, unless both sides are there


def _words(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name)
    return tuple(re.findall(r"[左右]|\d+|[^\W\d_左右]+", spaced.casefold()))


def opposites(names: Sequence[str]) -> list[int | None]:
    """Each name's index in a mirrored image, or None if it names a side and has no opposite."""
    spelled = [_words(name) for name in names]
    indices = defaultdict(list)
    for index, words in enumerate(spelled):
        indices[words].append(index)

    def partner(index: int, words: tuple[str, ...]) -> int | None:
        whole = tuple(_OTHER_SIDE.get(word, word) for word in words)
        within = tuple(re.sub("left|right", lambda side: _OTHER_SIDE[side[0]], w) for w in words)
        for other in (whole, within):
            if other != words and other in indices:
                letter = len(words) == 1 and words[0] in _ABBREVIATIONS  # L is no mirrored R
                unique = len(indices[other]) == len(indices[words]) == 1
                return indices[other][0] if unique and not letter else None
        return None if (set(words) & _OTHER_SIDE.keys()) - _ABBREVIATIONS else index

    found = [partner(*entry) for entry in enumerate(spelled)]
    return [p if p is not None and found[p] == index else None for index, p in enumerate(found)]


def flip_pairs(names: Sequence[str], indices: Sequence[int] = ()) -> list[tuple[str, str]]:
    """The keypoints that swap in a mirror: by `indices`, or by names such as left_eye."""
    if indices:
        return [(name, names[indices[i]]) for i, name in enumerate(names) if i <= indices[i]]
    return [(names[a], names[b]) for a, b in enumerate(opposites(names)) if b is not None and a < b]
