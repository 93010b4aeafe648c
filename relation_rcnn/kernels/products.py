"""Matrix products that run as 1x1 convolutions when they are large, float32 and on an AVX-512 CPU.

PyTorch gives convolutions to oneDNN and plain products to MKL, there half as fast on AMD chips.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import onednn

LARGE = 2**24  # multiplications


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not _suits_onednn(x, self.out_features):
            return F.linear(x, self.weight, self.bias)
        return on_rows(lambda image: F.conv2d(image, self.weight[:, :, None, None], self.bias), x)


class Multiplier:
    """`x @ matrices`, for many x (..., H, Q, A) and the same matrices (..., H, A, B).

    The result may lie in memory as (Q, H, B).
    """

    def __init__(self, matrices: Tensor) -> None:
        self.matrices = matrices
        self._grouped: onednn.Convolution | None = None

    def __call__(self, x: Tensor) -> Tensor:
        plain = x.dim() != 3 or torch.is_grad_enabled()
        if plain or not _suits_onednn(x, self.matrices.shape[-1]):
            return x @ self.matrices
        if self._grouped is None:
            weight = self.matrices.transpose(1, 2).flatten(0, 1)[:, :, None, None]
            self._grouped = onednn.Convolution(weight, None, groups=len(x))
        rows = on_rows(self._grouped, x.transpose(0, 1).flatten(1))
        return rows.unflatten(1, (len(x), -1)).transpose(0, 1)


def on_rows(convolution: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a 1x1 convolution to (..., C), as to the pixels of one channels-last image."""
    out = convolution(x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2))
    return out.permute(0, 2, 3, 1).reshape(*x.shape[:-1], out.shape[1])


def _suits_onednn(x: Tensor, width: int) -> bool:
    return onednn.AVX512 and onednn.runs_in_float32(x) and x.numel() * width > LARGE
