"""Convolutions and linear layers for inference, with their weights cast and laid out once."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d
from torch import Tensor, nn

from ...layers.products import HAS_ONEDNN
from .layers import FoldedConv2d

ACTIVATIONS: dict[str, Any] = {"none": lambda x: x, "relu": F.relu_, "gelu": F.gelu}


class FusedConv(nn.Module):
    """A convolution, its frozen norm, an optional residual and an activation.

    On a CPU they are one oneDNN call: the operators that `torch.compile` emits, without its wait.
    """

    def __init__(self, conv: nn.Conv2d, precision: torch.dtype, activation: str = "none") -> None:
        super().__init__()
        weight, bias = conv.folded() if isinstance(conv, FoldedConv2d) else (conv.weight, conv.bias)
        self.weight = weight.detach().to(precision, memory_format=torch.channels_last)
        self.bias = None if bias is None else bias.detach().to(precision)
        self.activation = "relu" if _is_relu(getattr(conv, "activation", None)) else activation
        self.geometry: Any = conv.padding, conv.stride, conv.dilation, conv.groups
        self.onednn = weight.is_cpu and _onednn_runs(precision)
        self._by_size: dict[torch.Size, Tensor] = {}
        self._by_layout: dict[bytes, Tensor] = {}

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """With `residual`, the result may be written over it."""
        x = x.to(self.weight.dtype, memory_format=torch.channels_last)
        if not self.onednn:
            padding, stride, dilation, groups = self.geometry
            x = F.conv2d(x, self.weight, self.bias, stride, padding, dilation, groups)
            return ACTIVATIONS[self.activation](x if residual is None else x.add_(residual))
        conv = x, self._weight_for(x), self.bias, *self.geometry
        if residual is None:
            return torch.ops.mkldnn._convolution_pointwise(*conv, self.activation, [], "none")
        residual = residual.to(x.dtype, memory_format=torch.channels_last)
        after: Any = "add", None, None if self.activation == "none" else self.activation, [], None
        return torch.ops.mkldnn._convolution_pointwise_.binary(residual, *conv, *after)

    def _weight_for(self, x: Tensor) -> Tensor:
        """The weight in oneDNN's layout. That depends on the input's size, but there are few."""
        if x.shape not in self._by_size:
            operators = torch.ops.mkldnn
            packed = operators._reorder_convolution_weight(self.weight, *self.geometry, x.shape)
            layout = operators._get_mkldnn_serialized_md(packed).numpy().tobytes()
            self._by_size[x.shape] = self._by_layout.setdefault(layout, packed)
        return self._by_size[x.shape]


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear, precision: torch.dtype) -> None:
        super().__init__()
        self.out_features, self.in_features = linear.weight.shape
        self.weight, self.bias = (p.detach().to(precision) for p in (linear.weight, linear.bias))
        self.onednn = self.weight.is_cpu and _onednn_runs(precision)
        if self.onednn:
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.bias.dtype)
        if not self.onednn:
            return F.linear(x, self.weight, self.bias)
        if not x.numel():
            return x.new_empty(*x.shape[:-1], self.out_features)
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


def is_plain_convolution(module: nn.Module) -> bool:
    if type(module) not in (nn.Conv2d, Conv2d, FoldedConv2d):
        return False
    activation = getattr(module, "activation", None)
    return (
        (isinstance(module, FoldedConv2d) or getattr(module, "norm", None) is None)
        and (activation is None or _is_relu(activation))
        and module.padding_mode == "zeros"
        and not isinstance(module.padding, str)
    )


def _is_relu(activation: Any) -> bool:
    return activation is F.relu or isinstance(activation, nn.ReLU)


def _onednn_runs(precision: torch.dtype) -> bool:
    if HAS_ONEDNN and precision == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return HAS_ONEDNN and precision == torch.float32
