"""3x3 convolution by Winograd's F(4x4, 3x3), which takes a quarter of the multiplications.

Each 4x4 tile of the output comes from a 6x6 tile of the input. In the basis of the matrices below,
the convolution is 36 matrix products over the channels. Results are equal to about 1e-5.

Shapes: T tiles, C channels.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels import onednn
from ..layers.float32 import full_precision

MIN_CHANNELS, MIN_PIXELS = 128, 2000  # below these, the transforms cost what the products save
BAND = 256  # tiles worked on at once: what stays in cache


def _on_both_axes(rows: list[list[float]]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float64, device="cpu")
    return torch.kron(matrix, matrix).float()


# The three matrices for the points 0, 1, -1, 2, -2 and infinity.
INPUT = _on_both_axes(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
WEIGHT = _on_both_axes(
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ]
)
OUTPUT = _on_both_axes(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]
)
CONSTANT = 7  # the product that reaches all 16 outputs with a factor of 1


def is_plain_3x3(conv: nn.Conv2d) -> bool:
    geometry = conv.kernel_size, conv.padding, conv.stride, conv.dilation, conv.groups
    return geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and conv.padding_mode == "zeros"


def is_faster(x: Tensor, weight: Tensor) -> bool:
    """Whether `convolve` takes these, and is faster than oneDNN."""
    return (
        onednn.runs_in_float32(x)
        and (not onednn.AVX512 or onednn.is_intel())  # the products here are MKL's
        and weight.dtype == x.dtype
        and x.dim() == 4
        and min(weight.shape[:2]) >= MIN_CHANNELS
        and x.numel() >= MIN_PIXELS * weight.shape[1]
    )


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)` for float32 on a CPU."""
    return _Convolution.apply(x, weight, bias)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("A Winograd convolution has no second derivative.")
        (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        with full_precision(gradient):
            return (
                _input_gradient(weight, gradient) if needed[0] else None,
                _weight_gradient(x, gradient) if needed[1] else None,
                gradient.sum(dim=(0, 2, 3)) if needed[2] else None,
            )


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (count, _, height, width), channels = x.shape, len(weight)
    matrices = (WEIGHT @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(36, channels, -1).mT
    # Laid out as `F.conv2d` does it: a loss may `view` what follows.
    last = any(t.is_contiguous(memory_format=torch.channels_last) for t in (x, weight))
    layout = torch.channels_last if last else torch.contiguous_format
    size = count, channels, height, width
    out = torch.empty(size, dtype=x.dtype, device=x.device, memory_format=layout)
    scratch = _Scratch()
    for images, rows in _bands(x):
        tiles = _tiles(x[images], rows, 1, INPUT, scratch)
        products = torch.bmm(tiles, matrices, out=scratch.take(*tiles.shape[:2], channels))
        if bias is not None:
            products[CONSTANT] += bias
        place = out[images, :, rows].permute(0, 2, 3, 1)
        tiles = _each_tile(OUTPUT, products.transpose(0, 1), scratch)
        tiles = tiles.view(len(place), -1, math.ceil(width / 4), 4, 4, channels).transpose(2, 3)
        band = scratch.take(*tiles.shape).copy_(tiles).flatten(3, 4).flatten(1, 2)
        place.copy_(band[:, : place.shape[1], :width])
    return out


def _input_gradient(weight: Tensor, gradient: Tensor) -> Tensor:
    mirrored = weight.flip(2, 3).transpose(0, 1).contiguous(memory_format=torch.channels_last)
    return _forward(gradient, mirrored, None)


def _weight_gradient(x: Tensor, gradient: Tensor) -> Tensor:
    sums, scratches = x.new_zeros(36, gradient.shape[1], x.shape[1]), (_Scratch(), _Scratch())
    for images, rows in _bands(x):
        outputs = _tiles(gradient[images], rows, 0, OUTPUT.T, scratches[0])
        sums.baddbmm_(outputs.mT, _tiles(x[images], rows, 1, INPUT, scratches[1]))
    return (WEIGHT.T @ sums.flatten(1)).view(3, 3, *sums.shape[1:]).permute(2, 3, 0, 1)


class _Scratch:
    """Two buffers, taken in turns. Fresh memory for each step would cost as much as the work."""

    def __init__(self) -> None:
        self.buffers = [torch.empty(0, dtype=torch.float32, device="cpu") for _ in range(2)]

    def take(self, *shape: int) -> Tensor:
        """It writes over the last but one that was taken."""
        self.buffers.reverse()
        if len(self.buffers[0]) < math.prod(shape):
            self.buffers[0] = self.buffers[0].new_empty(math.prod(shape))
        return self.buffers[0][: math.prod(shape)].view(shape)


def _bands(x: Tensor) -> Iterator[tuple[slice, slice]]:
    """The images and rows of each band: some rows of a large image, or several small images."""
    count, _, height, width = x.shape
    tiles = math.ceil(height / 4) * math.ceil(width / 4)
    together, step = max(BAND // tiles, 1), 4 * math.ceil(height / 4 / math.ceil(tiles / BAND))
    for first in range(0, count, together):
        for top in range(0, height, step):
            yield slice(first, first + together), slice(top, min(top + step, height))


def _tiles(x: Tensor, rows: slice, margin: int, basis: Tensor, scratch: _Scratch) -> Tensor:
    """(36, T, C): the 4x4 tiles of these rows, with `margin` pixels around each, in `basis`."""
    count, channels, _, width = x.shape
    pixels = x[:, :, max(rows.start - margin, 0) : rows.stop + margin].permute(0, 2, 3, 1)
    sides = (4 * math.ceil(side / 4) + 2 * margin for side in (rows.stop - rows.start, width))
    band, top = scratch.take(count, *sides, channels).zero_(), max(margin - rows.start, 0)
    band[:, top : top + pixels.shape[1], margin : margin + width] = pixels
    side = 4 + 2 * margin
    tiles = band.unfold(1, side, 4).unfold(2, side, 4).movedim(3, -1)
    tiles = scratch.take(*tiles.shape).copy_(tiles).view(-1, side * side, channels)
    return _each_tile(basis, tiles, scratch).transpose(0, 1)


def _each_tile(matrix: Tensor, tiles: Tensor, scratch: _Scratch) -> Tensor:
    out = scratch.take(len(tiles), len(matrix), tiles.shape[2])
    return torch.bmm(matrix.expand(len(tiles), -1, -1), tiles, out=out)
