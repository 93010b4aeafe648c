"""RoIAlign as one sparse product, for CPUs, where torchvision's kernel is a scalar loop.

A bin's mean of bilinear samples is a weighted sum of a small block of pixels, and the weights
factor into a row part and a column part. `embedding_bag` adds whole channel vectors at once.

Shapes: R boxes, S bins a side, T pixels that a bin touches along one axis, C channels.
R comes last where it can, since PyTorch is slow on a short last dimension.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers.float32 import full_precision


def pyramid_roi_align(
    maps: list[Tensor],
    scales: list[float],
    rois: Tensor,
    levels: Tensor,
    size: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """Pool `rois` (R, 5: image, x1, y1, x2, y2; R > 0) from `maps[levels]` into (R, C, S, S).

    Equal to `torchvision.ops.roi_align` on each level, but channels-last.
    """
    table = torch.cat([m.permute(0, 2, 3, 1).flatten(0, 2) for m in maps])
    if table.requires_grad:  # many bins add their gradients into one pixel
        table = table.float()
    corners = rois[:, 1:].nan_to_num() * torch.tensor(scales)[levels, None]
    start, step, samples, taps = bins_of(corners, size, sampling_ratio, aligned)

    # Boxes whose bins touch blocks of one shape are put side by side, and expanded together.
    shapes, order = (taps[:, 1] * 2**16 + taps[:, 0]).sort()
    shapes, counts = (x.tolist() for x in shapes.unique_consecutive(return_counts=True))
    levels = levels[order]
    extent = torch.tensor([(m.shape[3], m.shape[2]) for m in maps])
    pixels = extent.prod(dim=1)
    level_start = (pixels.cumsum(0) - pixels) * len(maps[0])
    origin = (level_start[levels] + rois[order, 0].long() * pixels[levels]).int()
    extent = extent[levels].int()
    start, step, samples = start[order], step[order], samples[order]
    index, weight = axis_weights(start, step, samples, extent, int(taps.max()), size)
    index[1] = index[1] * extent[:, 0] + origin

    blocks = [divmod(shape, 2**16) for shape in shapes]
    indices = _expand(torch.add, index, blocks, counts)
    weights = _expand(torch.mul, weight, blocks, counts)
    lengths = taps[order].prod(dim=1).repeat_interleave(size * size)
    with full_precision(table):
        bins = F.embedding_bag(
            indices,
            table,
            (lengths.cumsum(0) - lengths).int(),
            mode="sum",
            per_sample_weights=weights.to(table.dtype),
        )
    bins = bins.to(maps[0].dtype).view(len(rois), size, size, -1)
    return bins.index_select(0, order.argsort()).permute(0, 3, 1, 2)


def bins_of(
    corners: Tensor, size: int, sampling_ratio: int, aligned: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The bins of boxes (R, 4) that are given in their maps' pixels.

    Returns:
        (R, 2) each, on x and y: where the first bin starts, and one bin's side, its number of
        samples and the most pixels that it touches.
    """
    corners = corners - 0.5 * aligned
    start, span = corners[:, :2], corners[:, 2:] - corners[:, :2]
    step = span.clamp(min=0.0 if aligned else 1.0) / size
    samples = torch.full_like(step, sampling_ratio) if sampling_ratio > 0 else step.ceil()
    return start, step, samples, (step * (1 - 1 / samples.clamp(min=1))).ceil().long() + 2


def _expand(
    combine: Callable[[Tensor, Tensor], Tensor],
    axes: Tensor,
    blocks: list[tuple[int, int]],
    counts: list[int],
) -> Tensor:
    """Every bin's block of pixels in one list, from the two axes' values (2, S, T, R)."""
    across, down = axes[0, None, :, None], axes[1, :, None, :, None]
    parts = []
    for y, x, (rows, columns) in zip(down.split(counts, 4), across.split(counts, 4), blocks):
        block = combine(y.narrow(2, 0, rows), x.narrow(3, 0, columns))
        parts.append(block.flatten(0, 3).T.flatten())
    return torch.cat(parts)


def axis_weights(
    start: Tensor, step: Tensor, samples: Tensor, extent: Tensor, taps: int, size: int
) -> tuple[Tensor, Tensor]:
    """From (R, 2) each, the pixels (2, S, T, R) that bins touch on x and y, and their weights."""
    start, step, samples, extent = (
        v.T.contiguous()[:, None, None] for v in (start, step, samples, extent)
    )
    count: Any = samples.max().clamp(min=1).long()  # a trace would fix a plain integer
    sample = torch.arange(count)[:, None]
    share = 1 / samples.clamp(min=1)
    position = start + step * (torch.arange(size)[:, None, None] + (sample + 0.5) * share)
    share = share * ((sample < samples) & (position >= -1) & (position <= extent))
    position = position.clamp(min=0).minimum(extent - 1)
    first = position[:, :, :1].floor()
    position = position - first
    below = position.long().clamp(max=taps - 2)
    above_share = (position - below) * share
    weight = position.new_zeros(2, size, taps, position.shape[3])
    weight = weight.scatter_add_(2, below, share - above_share)
    weight = weight.scatter_add_(2, below + 1, above_share)
    index = first.int() + torch.arange(taps, dtype=torch.int32)[:, None]
    return index.minimum(extent - 1), weight
