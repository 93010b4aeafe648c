"""Deformable RoI pooling (Dai et al., Deformable Convolutional Networks, ICCV 2017).

Shapes: R boxes as x1, y1, x2, y2; C channels; S bins a side; n samples a bin along each axis.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .constants import constant
from .float32 import at_least_float32, full_precision

OUTSIDE = -2.0  # a position at which `grid_sample` reads only its zero padding


def deformable_roi_align(features: Tensor, boxes: Tensor, offsets: Tensor, samples: int) -> Tensor:
    """RoIAlign on one image, with each bin moved by its own offset.

    With zero offsets it is `torchvision.ops.roi_align(..., aligned=True)`.

    Args:
        features: (1, C, H, W).
        boxes: (R, 4), in the pixels of `features`.
        offsets: (R, 2, S, S), each bin's move in x and y, as shares of its box's width and height.
        samples: n.

    Returns:
        (R, C, S, S), in at least float32, with gradients for `features` and `offsets`.
    """
    # An exported graph can reshape for R = 0 only if every size is given, and R keeps its axis.
    count, side = boxes.shape[0], offsets.shape[3]
    with full_precision(features):
        features = at_least_float32(features)
        boxes, offsets = boxes.to(features), offsets.to(features)
        starts, sizes = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
        offsets = offsets.reshape(count, 2, side * side).transpose(1, 2)
        shares = (_lattice(side, boxes) / side + offsets)[:, :, None]
        shares = shares + (_lattice(samples, boxes) + 0.5) / (samples * side)
        points = starts[:, None, None] + sizes[:, None, None] * shares - 0.5  # R, S², n², 2

        # As in RoIAlign, a sample within a pixel of the map takes its edge, and any other is 0.
        extent = constant([features.shape[3], features.shape[2]], boxes)
        inside = ((points >= -1) & (points <= extent)).all(dim=3, keepdim=True)
        points = torch.where(inside, points.clamp(min=0).minimum(extent - 1), OUTSIDE)
        grid = ((2 * points + 1) / extent - 1).reshape(count * side * side, samples**2, 2)
        bins = F.grid_sample(features, grid[None], align_corners=False)[0].mean(dim=2)
    return bins.reshape(features.shape[1], count, side, side).transpose(0, 1)


def _lattice(side: int, like: Tensor) -> Tensor:
    """(side², 2): the x and y of a square's cells, row by row."""
    steps = torch.arange(side, dtype=like.dtype, device=like.device)
    return torch.stack([steps.expand(side, -1), steps[:, None].expand(-1, side)], 2).flatten(0, 1)
