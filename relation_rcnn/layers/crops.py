"""Cutting a square crop around each box from a pyramid of maps.

Shapes: R boxes as x1, y1, x2, y2; C channels; S samples a side.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .constants import constant

CONTEXT = 1.5  # a crop's side over its box's
PIXEL_LEVELS = 4
MIN_CONTRAST = 4.0  # grey levels; flatter crops are not stretched further


def crop_maps(maps: list[Tensor], strides: list[int], boxes: Tensor, side: int) -> Tensor:
    """(R, C, S, S), each from the coarsest of the `maps` (1, C, H, W) that resolves its samples.

    Only the sampled pixels are read, each with all of its channels at once.
    """
    points, levels, extents = _on_levels(_sample_points(boxes, side), maps, strides)
    points = points - 0.5
    first = points.floor()
    pixels = torch.stack([first, (first + 1).minimum(extents - 1)], dim=3).long()
    shares = torch.stack([first + 1 - points, points - first], dim=3)
    starts = pixels[:, 1] * extents[:, :1].long()
    index = (starts[:, :, None, :, None] + pixels[:, 0, None, :, None, :]).reshape(-1, side**2, 4)
    weights = shares[:, 1, :, None, :, None] * shares[:, 0, None, :, None, :]
    weights = weights.reshape(-1, side**2, 1, 4)

    def crop(level: int, rows: Tensor) -> Tensor:
        table = maps[level].permute(0, 2, 3, 1).flatten(0, 2)
        if torch.jit.is_tracing():  # `embedding_bag` would be exported as a loop over the samples
            return (weights[rows] @ table[index[rows]]).flatten(0, 2)
        own = index[rows].flatten(0, 1)
        if table.dtype != weights.dtype:
            used, own = own.unique(return_inverse=True)
            table = table.index_select(0, used).to(weights.dtype)
        own_weights = weights[rows].flatten(0, 2)
        return F.embedding_bag(own, table, mode="sum", per_sample_weights=own_weights)

    shape = -1, side, side, int(maps[0].shape[1])
    crops = level_by_level(lambda *part: crop(*part).reshape(shape), levels, len(maps))
    return crops.permute(0, 3, 1, 2)


def crop_pixels(
    image: Tensor, corner: Tensor, boxes: Tensor, side: int, unit: Tensor | float = 1.0
) -> Tensor:
    """(R, 3, S, S), each standardized, and 0 outside the image.

    Args:
        image: (1, 3, H, W), with any offset and any padding.
        corner: (2,), its width and height without the padding.
        unit: the grey levels that 1 in the image stands for; (3, 1, 1) to give each channel's.
    """
    images = [image]
    for _ in range(PIXEL_LEVELS - 1):
        images.append(_halved(images[-1]))
    points = _sample_points(boxes, side)
    scaled, levels, extents = _on_levels(points, images, [2**i for i in range(PIXEL_LEVELS)])
    x, y = (2 * scaled / extents - 1).unbind(dim=1)
    grid = torch.stack([x[:, None].expand(-1, side, -1), y[..., None].expand(-1, -1, side)], dim=3)
    grid = grid.reshape(-1, side**2, 2)

    def crop(level: int, rows: Tensor) -> Tensor:
        if not (torch.jit.is_tracing() or len(rows)):  # a thin image's level may have no pixels
            return image.new_empty(0, 3, side**2)
        samples = F.grid_sample(images[level], grid[rows][None], align_corners=False)
        return samples[0].transpose(0, 1)

    crops = level_by_level(crop, levels, PIXEL_LEVELS).reshape(-1, 3, side, side)
    crops = (crops - crops.mean(dim=(2, 3), keepdim=True)) * unit
    contrast = (crops.square().mean(dim=(1, 2, 3), keepdim=True) + MIN_CONTRAST**2).sqrt()
    inside = ((points >= 0) & (points <= corner[:, None])).to(crops.dtype)
    return crops * (inside[:, None, 0, None] * inside[:, None, 1, :, None] / contrast)


def level_by_level(function: Callable[[int, Tensor], Tensor], levels: Tensor, count: int) -> Tensor:
    """Join `function(level, rows)` of each of `count` levels, in the order of `levels` (R,)."""
    rows = [(levels == level).nonzero()[:, 0] for level in range(count)]
    parts = [function(level, own) for level, own in enumerate(rows)]
    return torch.cat(parts).index_select(0, torch.cat(rows).argsort())


def extents_of(maps: list[Tensor], like: Tensor) -> Tensor:
    """(len(maps), 2): each one's width and height, which a trace does not fix."""
    return constant([m.shape[axis] for m in maps for axis in (3, 2)], like).reshape(-1, 2)


def _on_levels(
    points: Tensor, maps: list[Tensor], strides: list[int]
) -> tuple[Tensor, Tensor, Tensor]:
    """The `points` (R, 2, S) within each box's map, its level (R,) and its extent (R, 2, 1)."""
    spacing = (points[:, :, 1] - points[:, :, 0]).prod(dim=1).sqrt()
    scales = constant(strides, points)
    levels = (spacing[:, None] >= scales[1:]).long().sum(dim=1)
    extents = extents_of(maps, points)[levels][..., None]
    points = (points / scales[levels][:, None, None]).clamp(min=0.5).minimum(extents - 0.5)
    return points, levels, extents


def _halved(image: Tensor) -> Tensor:
    """As `avg_pool2d(image, 2)`, which on a CPU takes eight times as long for three channels."""
    if torch.jit.is_tracing():
        return F.avg_pool2d(image, 2)
    rows = image[:, :, :-1:2] + image[:, :, 1::2]
    return (rows[..., :-1:2] + rows[..., 1::2]).mul_(0.25)


def _sample_points(boxes: Tensor, side: int) -> Tensor:
    """(R, 2, S): the x and the y of each crop's samples."""
    centres, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)
    steps = (torch.arange(side, device=boxes.device) + 0.5) / side - 0.5
    return centres[..., None] + CONTEXT * sizes[..., None] * steps
