"""Inference-only forms of a model's layers: weights cast once, activations fused."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d
from detectron2.modeling.backbone.resnet import BottleneckBlock
from torch import Tensor, nn

from ..layers import RelationModule
from ..layers.products import Linear
from .speed import FoldedConv2d

ACTIVATIONS: dict[str, Any] = {"none": lambda x: x, "relu": F.relu_, "gelu": F.gelu}


class FusedConv(nn.Module):
    """A convolution, its frozen norm, an optional residual and an activation.

    On a CPU they are one oneDNN call: the operators that `torch.compile` emits, without its wait.
    """

    def __init__(self, conv: nn.Conv2d, precision: torch.dtype) -> None:
        super().__init__()
        weight, bias = conv.folded() if isinstance(conv, FoldedConv2d) else (conv.weight, conv.bias)
        self.weight = weight.detach().to(precision, memory_format=torch.channels_last)
        self.bias = None if bias is None else bias.detach().to(precision)
        self.activation = "relu" if _is_relu(getattr(conv, "activation", None)) else "none"
        self.geometry: Any = conv.padding, conv.stride, conv.dilation, conv.groups
        self.onednn = weight.is_cpu and _onednn_runs(precision)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """With `residual`, the result may be written over it."""
        x = x.to(self.weight.dtype, memory_format=torch.channels_last)
        if not self.onednn:
            padding, stride, dilation, groups = self.geometry
            x = F.conv2d(x, self.weight, self.bias, stride, padding, dilation, groups)
            return ACTIVATIONS[self.activation](x if residual is None else x.add_(residual))
        conv = x, self.weight, self.bias, *self.geometry
        if residual is None:
            return torch.ops.mkldnn._convolution_pointwise(*conv, self.activation, [], "none")
        residual = residual.to(x.dtype, memory_format=torch.channels_last)
        after: Any = "add", None, self.activation, [], None
        return torch.ops.mkldnn._convolution_pointwise_.binary(residual, *conv, *after)


class FusedBottleneck(BottleneckBlock):
    def forward(self, x: Tensor) -> Tensor:
        inner = self.conv2(self.conv1(x))
        return self.conv3(inner, x if self.shortcut is None else self.shortcut(x))


class IdleRelationModule(RelationModule):
    """What an untrained module comes to, since its value layer is zero."""

    def forward(self, features: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return features


@torch.no_grad()
def fuse(model: nn.Module, precision: torch.dtype) -> None:
    """Change an accelerated model in place. It can no longer be trained, saved or moved."""
    for name, module in list(model.named_modules()):
        # FPN calls its convolutions through lists of its own, so they cannot be replaced.
        trunk = name.startswith(("backbone.", "proposal_generator.")) and ".fpn_" not in name
        if trunk and _is_plain_convolution(module):
            assert isinstance(module, nn.Conv2d)
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, FusedConv(module, precision))
        elif isinstance(module, RelationModule) and "box_head" in name:
            if not (module.value.weight.any() or module.value.bias.any()):
                module.__class__ = IdleRelationModule
        elif isinstance(module, Linear) and "box_head" in name and not name.endswith("geometry"):
            module.to(precision)

    for name, module in model.named_modules():
        parts = dict(module.named_children())
        convs = [part for part in parts.values() if isinstance(part, FusedConv)]
        # A stage's first block must not write over its input, which may be an output too.
        if type(module) is BottleneckBlock and len(convs) == len(parts):
            if "shortcut" in parts or not name.endswith(".0"):
                module.__class__ = FusedBottleneck
                module.conv1.activation = module.conv2.activation = module.conv3.activation = "relu"
        elif type(module).__name__ == "Mlp" and convs and _is_gelu(parts.get("act")):  # timm's
            convs[0].activation, module.act = "gelu", nn.Identity()


def _is_plain_convolution(module: nn.Module) -> bool:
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


def _is_gelu(activation: Any) -> bool:
    exact = getattr(activation, "approximate", "none") == "none"
    return type(activation).__name__ == "GELU" and exact


def _onednn_runs(precision: torch.dtype) -> bool:
    x86 = "AVX" in torch.backends.cpu.get_cpu_capability()
    if not (x86 and hasattr(torch.ops.mkldnn, "_convolution_pointwise_")):
        return False
    bfloat16 = precision == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return precision == torch.float32 or bfloat16
