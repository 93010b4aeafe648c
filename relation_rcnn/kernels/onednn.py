"""oneDNN's convolution, through the operators that `torch.compile` emits, with no compilation."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

KEPT_SIZES = 64
OPERATORS = torch.ops.mkldnn
# With AVX2 alone, MKL's products are as fast as oneDNN's, and their gradients twice as fast.
AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def is_intel() -> bool:
    """Whether Linux says that the CPU is Intel's. MKL makes full use of AVX-512 only on those."""
    info = Path("/proc/cpuinfo")
    return info.exists() and b"GenuineIntel" in info.read_bytes()


def has_native_bfloat16() -> bool:
    """Whether the CPU multiplies in bfloat16 itself. False if PyTorch does not say."""
    return getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


@cache
def available(dtype: torch.dtype = torch.float32) -> bool:
    """Whether the private operators exist, and give `F.conv2d`'s result on a small example."""
    if "AVX" not in torch.backends.cpu.get_cpu_capability():
        return False
    values = torch.arange(64, device="cpu").remainder(5).sub(2).view(4, 4, 2, 2)
    x = values.to(dtype, memory_format=torch.channels_last)
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            if dtype == torch.bfloat16 and not OPERATORS._is_mkldnn_bf16_supported():
                return False
            weight, bias = x[:, :, :1, :1].clone(), x[:, 0, 0, 0].clone()
            convolution, plain = Convolution(weight, bias), F.conv2d(x, weight, bias)
            found = convolution(x, "relu"), convolution(x, "relu", x.clone())
            return torch.equal(found[0], plain.relu()) and torch.equal(found[1], (plain + x).relu())
    except (AttributeError, RuntimeError, TypeError):
        return False


def runs(tensor: Tensor) -> bool:
    """Whether oneDNN computes on this tensor's device and type, outside `torch.compile`."""
    return (
        not torch.compiler.is_compiling()
        and tensor.is_cpu
        and bool(torch.backends.mkldnn.enabled)
        and tensor.dtype in (torch.float32, torch.bfloat16)
        and available(tensor.dtype)
    )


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
