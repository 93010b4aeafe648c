"""What Detectron2 needs to know about keypoints, from their names."""

import re
from collections.abc import Sequence

_PAIRED = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
PERSON_KEYPOINTS = ("nose", *(f"{side}_{part}" for part in _PAIRED for side in ("left", "right")))
_MIRROR = {"left": "right", "Left": "Right", "LEFT": "RIGHT", "l": "r", "L": "R"}
_LEFT = re.compile(r"left|Left|LEFT|(?<![A-Za-z])[lL](?![a-z])")


def flip_pairs(names: Sequence[str], indices: Sequence[int] = ()) -> list[tuple[str, str]]:
    """The keypoints that swap in a mirror: by `indices`, or by names such as left_eye."""
    if indices:
        return [(name, names[indices[i]]) for i, name in enumerate(names) if i <= indices[i]]
    pairs = ((name, _LEFT.sub(lambda match: _MIRROR[match[0]], name)) for name in names)
    return [(left, right) for left, right in pairs if right != left and right in names]


def shifted(keypoints: Sequence[float], offset: float) -> list[float]:
    """Move x and y. COCO gives a pixel's index and Detectron2 its centre, 0.5 further on."""
    return [value if index % 3 == 2 else value + offset for index, value in enumerate(keypoints)]
