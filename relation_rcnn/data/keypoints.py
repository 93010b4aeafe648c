"""What Detectron2 needs to know about keypoints."""

from collections.abc import Sequence

_PAIRED = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
PERSON_KEYPOINTS = ("nose", *(f"{side}_{part}" for part in _PAIRED for side in ("left", "right")))


def shifted(keypoints: Sequence[float], offset: float) -> list[float]:
    """Move x and y. COCO gives a pixel's index and Detectron2 its centre, 0.5 further on."""
    return [value if index % 3 == 2 else value + offset for index, value in enumerate(keypoints)]
