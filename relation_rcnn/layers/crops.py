"""Cutting a square crop around each box from a pyramid of maps, in one call to `grid_sample`.

Shapes: R boxes as x1, y1, x2, y2; C channels; S samples a side.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .constants import constant

CONTEXT = 1.5  # a crop's side over its box's
PIXEL_LEVELS = 4
MIN_CONTRAST = 4.0  # grey levels; flatter crops are not stretched further


def crop_maps(maps: list[Tensor], strides: list[int], boxes: Tensor, side: int) -> Tensor:
    """(R, C, S, S), each from the coarsest of the `maps` (1, C, H, W) that resolves its samples."""
    points = _sample_points(boxes, side)
    spacing = (points[:, :, 1] - points[:, :, 0]).prod(dim=1).sqrt()
    scales = constant(strides, boxes)
    level = (spacing[:, None] >= scales[1:]).long().sum(dim=1)

    # The maps lie one below the other, and each box's samples are clamped to its own map.
    extents = torch.stack([_extent(m, boxes) for m in maps])
    heights = extents[:, 1]
    origins = torch.stack([0 * heights, heights.cumsum(0) - heights], dim=1)
    width = maps[0].shape[3]
    stacked = torch.cat([F.pad(m.float(), [0, width - m.shape[3]]) for m in maps], dim=2)
    points = (points / scales[level, None, None]).clamp(min=0.5)
    points = points.minimum(extents[level, :, None] - 0.5) + origins[level, :, None]
    x, y = (2 * points / _extent(stacked, boxes)[:, None] - 1).unbind(dim=1)
    grid = torch.stack([x[:, None].expand(-1, side, -1), y[..., None].expand(-1, -1, side)], dim=3)
    crops = F.grid_sample(stacked, grid.flatten(0, 1)[None], align_corners=False)
    return crops.reshape(maps[0].shape[1], -1, side, side).transpose(0, 1)


def crop_pixels(image: Tensor, corner: Tensor, boxes: Tensor, side: int) -> Tensor:
    """(R, 3, S, S), each standardized, and 0 outside the image.

    Args:
        image: (1, 3, H, W) in grey levels, with any offset and any padding.
        corner: (2,), its width and height without the padding.
    """
    levels = [image]
    for _ in range(PIXEL_LEVELS - 1):
        levels.append(_halved(levels[-1]))
    crops = crop_maps(levels, [2**level for level in range(PIXEL_LEVELS)], boxes, side)
    crops = crops - crops.mean(dim=(2, 3), keepdim=True)
    contrast = (crops.square().mean(dim=(1, 2, 3), keepdim=True) + MIN_CONTRAST**2).sqrt()
    points = _sample_points(boxes, side)
    inside = ((points >= 0) & (points <= corner[:, None])).to(crops.dtype)
    return crops * (inside[:, None, 0, None] * inside[:, None, 1, :, None] / contrast)


def _halved(image: Tensor) -> Tensor:
    """As `avg_pool2d(image, 2)`, which on a CPU takes eight times as long for three channels."""
    rows = image[:, :, :-1:2] + image[:, :, 1::2]
    return (rows[..., :-1:2] + rows[..., 1::2]).mul_(0.25)


def _sample_points(boxes: Tensor, side: int) -> Tensor:
    """(R, 2, S): the x and the y of each crop's samples."""
    centres, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)
    steps = (torch.arange(side, device=boxes.device) + 0.5) / side - 0.5
    return centres[..., None] + CONTEXT * sizes[..., None] * steps


def _extent(values: Tensor, like: Tensor) -> Tensor:
    """(2,): the width and the height, which a trace does not fix."""
    return constant([values.shape[3], values.shape[2]], like)
