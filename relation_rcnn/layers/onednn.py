"""oneDNN's convolution, through the operators that `torch.compile` emits, without its wait."""

from typing import Any

import torch
from torch import Tensor

KEPT_SIZES = 64
OPERATORS = torch.ops.mkldnn
AVAILABLE = "AVX" in torch.backends.cpu.get_cpu_capability() and hasattr(
    OPERATORS,
    "_get_mkldnn_serialized_md",  # the newest of those in use
)
# With AVX2 alone, MKL's products are as fast as oneDNN's, and their gradients twice as fast.
AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def runs(tensor: Tensor) -> bool:
    """Whether oneDNN computes on this tensor's device and type."""
    if not (AVAILABLE and tensor.is_cpu and torch.backends.mkldnn.enabled):
        return False
    if tensor.dtype == torch.bfloat16:
        return OPERATORS._is_mkldnn_bf16_supported()
    return tensor.dtype == torch.float32


def runs_in_float32(tensor: Tensor) -> bool:
    """As `runs`, for a float32 tensor that is neither traced nor about to be autocast."""
    return (
        not torch.jit.is_tracing()
        and tensor.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and runs(tensor)
    )


class Convolution:
    """For channels-last inputs, with no gradient."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        padding: Any = (0, 0),
        stride: Any = (1, 1),
        dilation: Any = (1, 1),
        groups: int = 1,
    ) -> None:
        self.weight, self.bias = weight, bias
        self.geometry = padding, stride, dilation, groups
        self._by_size: dict[torch.Size, Tensor] = {}
        self._by_layout: dict[bytes, Tensor] = {}

    def __call__(
        self, x: Tensor, activation: str = "none", residual: Tensor | None = None
    ) -> Tensor:
        """With `residual`, it is added before the activation, and the result is written over it."""
        conv = x, self._packed(x.shape), self.bias, *self.geometry
        if residual is None:
            return OPERATORS._convolution_pointwise(*conv, activation, [], "none")
        after: Any = "add", None, None if activation == "none" else activation, [], None
        return OPERATORS._convolution_pointwise_.binary(residual, *conv, *after)

    def __reduce__(self) -> tuple[Any, ...]:
        return Convolution, (self.weight, self.bias, *self.geometry)  # packed ones cannot be copied

    def _packed(self, size: torch.Size) -> Tensor:
        """The weight as oneDNN lays it out for this size. All sizes share a few layouts."""
        if (packed := self._by_size.get(size)) is None:
            packed = OPERATORS._reorder_convolution_weight(self.weight, *self.geometry, size)
            layout = OPERATORS._get_mkldnn_serialized_md(packed).numpy().tobytes()
            if len(self._by_size) >= KEPT_SIZES:
                self._by_size.clear()
            packed = self._by_size[size] = self._by_layout.setdefault(layout, packed)
        return packed
