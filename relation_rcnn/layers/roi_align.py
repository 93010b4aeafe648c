"""RoIAlign as one sparse product, for CPUs, where torchvision's kernel is a scalar loop.

A bin's mean of bilinear samples is a weighted sum of a small block of pixels, and the weights
factor into a row part and a column part. `embedding_bag` adds whole channel vectors at once.

Shapes: R boxes, S bins a side, T pixels that a bin touches along one axis, C channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .precision import full_precision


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

    Equal to `torchvision.ops.roi_align` on each level.
    """
    table = torch.cat([m.permute(0, 2, 3, 1).flatten(0, 2) for m in maps])
    if table.requires_grad:  # many bins add their gradients into one pixel
        table = table.float()
    extent = torch.tensor([(m.shape[3], m.shape[2]) for m in maps])
    pixels = extent.prod(dim=1)
    level_start = (pixels.cumsum(0) - pixels) * len(maps[0])
    origin = (level_start[levels] + rois[:, 0].long() * pixels[levels]).int()
    extent = extent[levels].int()

    corners = rois[:, 1:].nan_to_num() * torch.tensor(scales)[levels, None] - 0.5 * aligned
    start, span = corners[:, :2], corners[:, 2:] - corners[:, :2]
    step = span.clamp(min=0.0 if aligned else 1.0) / size
    samples = torch.full_like(step, sampling_ratio) if sampling_ratio > 0 else step.ceil()
    taps = (step * (1 - 1 / samples.clamp(min=1))).ceil().long() + 2
    x, y = (
        _axis_weights(start[:, i], step[:, i], samples[:, i], extent[:, i], taps[:, i], size)
        for i in (0, 1)
    )
    x_index, x_weight = x
    y_index, y_weight = y[0] * extent[:, 0, None, None] + origin[:, None, None], y[1]

    # Boxes whose bins touch blocks of one shape are expanded together.
    shapes, order = (taps[:, 1] * 2**16 + taps[:, 0]).sort()
    shapes, counts = shapes.unique_consecutive(return_counts=True)
    indices, weights = [], []
    for shape, group in zip(shapes.tolist(), order.split(counts.tolist())):
        rows, columns = divmod(shape, 2**16)
        block = y_index[group, :, None, :rows, None] + x_index[group, None, :, None, :columns]
        indices.append(block.flatten())
        block = y_weight[group, :, None, :rows, None] * x_weight[group, None, :, None, :columns]
        weights.append(block.flatten())
    lengths = taps[order].prod(dim=1).repeat_interleave(size * size)
    with full_precision(table):
        bins = F.embedding_bag(
            torch.cat(indices),
            table,
            (lengths.cumsum(0) - lengths).int(),
            mode="sum",
            per_sample_weights=torch.cat(weights).to(table.dtype),
        )
    bins = bins.to(maps[0].dtype).view(len(rois), size, size, -1)
    return bins.index_select(0, order.argsort()).permute(0, 3, 1, 2).contiguous()


def _axis_weights(
    start: Tensor, step: Tensor, samples: Tensor, extent: Tensor, taps: Tensor, size: int
) -> tuple[Tensor, Tensor]:
    """The pixels (R, S, T) that each bin touches along one axis, and their weights."""
    start, step, samples, extent = (v[:, None, None] for v in (start, step, samples, extent))
    sample = torch.arange(max(int(samples.max()), 1))
    share = 1 / samples.clamp(min=1)
    position = start + step * (torch.arange(size)[:, None] + (sample + 0.5) * share)
    share = share * ((sample < samples) & (position >= -1) & (position <= extent))
    position = position.clamp(min=0).minimum(extent - 1)
    first = position[..., :1].floor()
    position = position - first
    width = int(taps.max())
    below = position.long().clamp(max=width - 2)
    above_share = (position - below) * share
    weight = position.new_zeros(*first.shape[:2], width)
    weight.scatter_add_(2, below, share - above_share).scatter_add_(2, below + 1, above_share)
    return (first.int() + torch.arange(width, dtype=torch.int32)).minimum(extent - 1), weight
