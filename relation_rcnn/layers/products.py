"""Matrix products that run as 1x1 convolutions when they are large, float32 and on a CPU.

PyTorch gives convolutions to oneDNN and plain products to MKL, which is half as fast on AMD chips.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LARGE = 2**24  # multiplications
HAS_ONEDNN = "AVX" in torch.backends.cpu.get_cpu_capability() and hasattr(
    torch.ops.mkldnn,
    "_get_mkldnn_serialized_md",  # the newest of the operators in use
)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if not _suits_onednn(x, self.out_features):
            return F.linear(x, self.weight, self.bias)
        image = x.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)
        out = F.conv2d(image, self.weight[:, :, None, None], self.bias)
        return out.permute(0, 2, 3, 1).reshape(*x.shape[:-1], self.out_features)


class Multiplier:
    """`x @ matrices`, for many x (..., H, Q, A) and the same matrices (..., H, A, B).

    The result may lie in memory as (Q, H, B).
    """

    def __init__(self, matrices: Tensor) -> None:
        self.matrices = matrices
        self._packed: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        plain = x.dim() != 3 or torch.is_grad_enabled() or torch.compiler.is_compiling()
        if plain or not _suits_onednn(x, self.matrices.shape[-1]):
            return x @ self.matrices
        heads, rows, _ = x.shape
        image = x.transpose(0, 1).reshape(1, rows, 1, -1).permute(0, 3, 1, 2)
        geometry = [0, 0], [1, 1], [1, 1], heads
        operators = torch.ops.mkldnn
        if self._packed is None:
            weight = self.matrices.transpose(1, 2).flatten(0, 1)[:, :, None, None]
            self._packed = operators._reorder_convolution_weight(weight, *geometry, image.shape)
        out = operators._convolution_pointwise(image, self._packed, None, *geometry, "none", [], "")
        return out.permute(0, 2, 3, 1).reshape(rows, heads, -1).transpose(0, 1)


def _suits_onednn(x: Tensor, width: int) -> bool:
    return (
        HAS_ONEDNN
        and x.is_cpu
        and x.dtype == torch.float32
        and not torch.jit.is_tracing()
        and not torch.is_autocast_enabled("cpu")
        and x.numel() * width > LARGE
    )
