"""Convolutions and linear layers for inference, with their weights cast and laid out once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels import onednn
from ..kernels.products import on_rows
from . import winograd
from .fast_layers import FastConv2d

ACTIVATIONS: dict[str, Any] = {"none": lambda x: x, "relu": F.relu_, "gelu": F.gelu}


class FusedConv(nn.Module):
    """A convolution, its frozen norm, a residual and an activation. On a CPU they are one call."""

    def __init__(self, conv: nn.Conv2d, precision: torch.dtype, activation: str = "none") -> None:
        super().__init__()
        weight, bias = conv.folded() if isinstance(conv, FastConv2d) else (conv.weight, conv.bias)
        self.kernel = onednn.Convolution(
            weight.detach().to(precision, memory_format=torch.channels_last),
            None if bias is None else bias.detach().to(precision),
            *(conv.padding, conv.stride, conv.dilation, conv.groups),
        )
        self.plain_3x3 = winograd.is_plain_3x3(conv)
        self.activation = "relu" if _is_relu(getattr(conv, "activation", None)) else activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """With `residual`, the result may be written over it."""
        kernel = self.kernel
        x = x.to(kernel.weight.dtype, memory_format=torch.channels_last)
        if self.plain_3x3 and winograd.is_faster(x, kernel.weight):
            x = winograd.convolve(x, kernel.weight, kernel.bias)
        elif onednn.runs(x):
            if residual is not None:
                residual = residual.to(x.dtype, memory_format=torch.channels_last)
            return kernel(x, self.activation, residual)
        else:
            padding, stride, dilation, groups = kernel.geometry
            x = F.conv2d(x, kernel.weight, kernel.bias, stride, padding, dilation, groups)
        return ACTIVATIONS[self.activation](x if residual is None else x.add_(residual))


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear, precision: torch.dtype) -> None:
        super().__init__()
        self.out_features, self.in_features = linear.weight.shape
        self.weight, self.bias = (p.detach().to(precision) for p in (linear.weight, linear.bias))
        weight = self.weight[:, :, None, None]
        self.kernel = onednn.Convolution(weight, self.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if x.numel() and onednn.AVX512 and onednn.runs(x):
            return on_rows(self.kernel, x)
        return F.linear(x, self.weight, self.bias)


def is_plain_convolution(module: nn.Module) -> bool:
    if type(module) not in (nn.Conv2d, FastConv2d):
        return False
    activation = getattr(module, "activation", None)
    return (
        getattr(module, "live_norm", None) is None
        and (activation is None or _is_relu(activation))
        and module.padding_mode == "zeros"
        and not isinstance(module.padding, str)
    )


def _is_relu(activation: Any) -> bool:
    return activation is F.relu or isinstance(activation, nn.ReLU)
