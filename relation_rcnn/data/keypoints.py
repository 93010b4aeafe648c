"""What Detectron2 needs to know about keypoints."""

import logging
from collections.abc import Sequence

from ..errors import InputError

logger = logging.getLogger(__name__)

_PAIRED = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
PERSON_KEYPOINTS = ("nose", *(f"{side}_{part}" for part in _PAIRED for side in ("left", "right")))
MEAN_SIGMA = 0.067  # of COCO's 17


def shifted(keypoints: Sequence[float], offset: float) -> list[float]:
    """Move x and y. COCO gives a pixel's index and Detectron2 its centre, 0.5 further on."""
    return [value if index % 3 == 2 else value + offset for index, value in enumerate(keypoints)]


def oks_sigmas(given: Sequence[float], predicted: int, labelled: int, label: str) -> list[float]:
    """The tolerance of each keypoint in keypoint AP. An empty list stands for COCO's own 17.

    Args:
        given: TEST.KEYPOINT_OKS_SIGMAS.
        predicted, labelled: the number of keypoints of the model, and of the data called `label`.
    """
    if predicted != labelled:
        raise InputError(
            f"The model has {predicted} keypoints, but {label} has {labelled}. To score boxes "
            "alone, set MODEL.KEYPOINT_ON False."
        )
    if given and len(given) != labelled:
        raise InputError(
            f"TEST.KEYPOINT_OKS_SIGMAS has {len(given)} values, but {label} has {labelled} "
            "keypoints."
        )
    if given or labelled == len(PERSON_KEYPOINTS):
        return list(given)
    message = "TEST.KEYPOINT_OKS_SIGMAS is not set, so each of the %d keypoints gets %g."
    logger.info(message, labelled, MEAN_SIGMA)
    return [MEAN_SIGMA] * labelled
