"""timm's ConvNeXt for inference. Its classes are known by name, since timm is slow to import."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .packed_layers import FusedConv, is_plain_convolution

NARROW = 64  # channels; PyTorch's CPU layer norm spends most of its time between shorter rows


class FusedConvNeXtBlock(nn.Module):
    """Four passes over the map: the norm's and the layer's scales are folded into the weights."""

    def __init__(self, block: Any, precision: torch.dtype, overwrite: bool) -> None:
        """Changes `block`'s weights. With `overwrite`, the result may be written over the input."""
        super().__init__()
        fold_scales(block)
        self.mix = FusedConv(block.conv_dw, precision)
        self.expand = FusedConv(block.mlp.fc1, precision, "gelu")
        self.reduce = FusedConv(block.mlp.fc2, precision)
        self.eps, self.overwrite = block.norm.eps, overwrite

    @staticmethod
    def can_replace(block: Any) -> bool:
        if type(block).__name__ != "ConvNeXtBlock" or type(block.mlp).__name__ != "Mlp":
            return False
        mlp = block.mlp
        return (
            all(map(is_plain_convolution, (block.conv_dw, mlp.fc1, mlp.fc2)))
            and ChannelNorm.can_replace(block.norm)
            and type(mlp.act).__name__ == "GELU"
            and getattr(mlp.act, "approximate", "none") == "none"
            and isinstance(block.shortcut, nn.Identity)
            and isinstance(mlp.norm, nn.Identity)
        )

    def forward(self, x: Tensor) -> Tensor:
        inner = self.expand(channel_norm(self.mix(x), self.eps))
        return self.reduce(inner, x if self.overwrite else x.clone())


def fold_scales(block: Any) -> None:
    """Move `gamma` and the norm's weight and bias into the MLP. The caller must not apply them."""
    norm, expand, reduce = block.norm, block.mlp.fc1, block.mlp.fc2
    expand.bias += expand.weight.flatten(1) @ norm.bias
    expand.weight *= norm.weight[:, None, None]
    if block.gamma is not None:
        reduce.weight *= block.gamma[:, None, None, None]
        reduce.bias *= block.gamma


class ChannelNorm(nn.Module):
    """timm's `LayerNorm2d`, in the model's precision."""

    def __init__(self, norm: nn.LayerNorm, precision: torch.dtype) -> None:
        super().__init__()
        self.weight, self.bias = (p.detach().to(precision) for p in (norm.weight, norm.bias))
        self.eps = norm.eps

    @staticmethod
    def can_replace(norm: Any) -> bool:
        return type(norm).__name__ == "LayerNorm2d" and norm.elementwise_affine

    def forward(self, x: Tensor) -> Tensor:
        return channel_norm(x.to(self.weight.dtype), self.eps, self.weight, self.bias)


def channel_norm(
    x: Tensor, eps: float, weight: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """Layer norm over the channels of (B, C, H, W)."""
    channels = x.shape[1]
    rows = x.permute(0, 2, 3, 1).contiguous()
    if channels >= NARROW or not x.is_cpu or x.dtype == torch.float32:
        return F.layer_norm(rows, [channels], weight, bias, eps).permute(0, 3, 1, 2)
    rows = rows @ (torch.eye(channels) - 1 / channels).to(x.dtype)  # subtracts the mean
    variance = torch.linalg.vector_norm(rows, dim=-1, keepdim=True).float().square_() / channels
    rows *= variance.add_(eps).rsqrt_().to(x.dtype)
    if weight is not None and bias is not None:
        width = rows.shape[2]  # whole lines at once, for the same reason
        rows.flatten(2).mul_(weight.repeat(width)).add_(bias.repeat(width))
    return rows.permute(0, 3, 1, 2)
