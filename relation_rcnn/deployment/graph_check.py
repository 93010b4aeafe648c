"""Holding an exported graph to PyTorch's results, at image sizes that it was not traced at."""

import cv2
import numpy as np
import torch
from detectron2.structures import Instances
from torch import Tensor

from ..errors import InputError
from ..inference.onnx_backend import OnnxBackend
from ..inference.overflow import watch_for_overflow
from .onnx_graph import WholeDetector

CHECK_SIZES = [(333, 517), (901, 400)]  # width, height


def check_graph(content: bytes, detector: WholeDetector, image: np.ndarray) -> int:
    """Hold the graph to PyTorch's results. Returns how many detections were compared."""
    backend = OnnxBackend(content, "The exported graph")
    watch_for_overflow(detector.model)
    compared = 0
    for size in CHECK_SIZES:
        resized = cv2.resize(image, size)
        expected = detector(torch.from_numpy(resized))
        if not _agree(backend.run([resized])[0], *expected):
            raise InputError(
                f"The exported graph disagrees with PyTorch on a {size[0]} x {size[1]} image, so "
                "nothing was written. A part of this model probably fixes the image's size."
            )
        compared += len(expected[0])
    return compared


def _agree(found: Instances, boxes: Tensor, scores: Tensor, classes: Tensor, *rest: Tensor) -> bool:
    """Rounding can swap near ties, so nine detections in ten must have a twin.

    Args:
        rest: the masks, the keypoints, or both.
    """
    twins = (
        (_distances(boxes, found.pred_boxes.tensor) < 1)
        & ((scores[:, None] - found.scores).abs() < 0.02)
        & (classes[:, None] == found.pred_classes)
    )
    if found.has("pred_masks"):
        twins &= _distances(rest[0], found.pred_masks.chances) < 0.2
    if found.has("pred_keypoints"):  # by their scores, since a flat heatmap's peak may be anywhere
        twins &= _distances(rest[-1][..., 2], found.pred_keypoints[..., 2]) < 0.05
    most = max(len(boxes), len(found))
    return int(twins.any(dim=1).sum()) >= 0.9 * most - (most > 3)


def _distances(a: Tensor, b: Tensor) -> Tensor:
    """(A, ...), (B, ...) -> (A, B): the largest difference between each two rows."""
    return torch.cdist(a.flatten(1), b.flatten(1), p=float("inf"))
