"""Faster forms of a Detectron2 model's stock layers, with the same parameters and results."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, DeformConv, FrozenBatchNorm2d, ModulatedDeformConv, ROIAlign
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.poolers import (
    ROIPooler,
    assign_boxes_to_levels,
    convert_boxes_to_pooler_format,
)
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes
from torch import Tensor, nn
from torchvision.ops import deform_conv2d

from ..kernels.products import Linear
from ..layers.float32 import full_precision
from . import winograd
from .proposals import CachedAnchorGenerator, FastRPN
from .roi_align import pyramid_roi_align


class FastConv2d(Conv2d):
    """Folds a frozen norm into the weights, and uses Winograd where that is faster."""

    @property
    def live_norm(self) -> nn.Module | None:
        """The norm that `folded` leaves out."""
        return None if isinstance(self.norm, FrozenBatchNorm2d) else self.norm

    def folded(self) -> tuple[Tensor, Tensor | None]:
        norm = self.norm
        if not isinstance(norm, FrozenBatchNorm2d):
            return self.weight, self.bias
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        mean = norm.running_mean if self.bias is None else norm.running_mean - self.bias
        return self.weight * scale[:, None, None, None], norm.bias - mean * scale

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.folded()
        if winograd.is_plain_3x3(self) and winograd.is_faster(x, weight):
            x = winograd.convolve(x, weight, bias)
        else:
            x = F.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)
        x = x if self.live_norm is None else self.live_norm(x)
        return x if self.activation is None else self.activation(x)


class FastPooler(ROIPooler):
    def forward(self, maps: list[Tensor], boxes: list[Boxes]) -> Tensor:
        return self.pool(maps, boxes).contiguous()

    def pool(self, maps: list[Tensor], boxes: list[Boxes]) -> Tensor:
        """The result, in whichever memory format costs least."""
        first = self.level_poolers[0]
        if not (maps[0].is_cpu and isinstance(first, ROIAlign) and any(map(len, boxes))):
            with full_precision(maps[0]):  # the stock pooler rounds boxes to the maps' precision
                return super().forward([m.float() for m in maps], boxes)
        levels = assign_boxes_to_levels(
            boxes, self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
        )
        return pyramid_roi_align(
            maps,
            [pooler.spatial_scale for pooler in self.level_poolers],
            convert_boxes_to_pooler_format(boxes),
            levels.clamp(0, len(maps) - 1),
            self.output_size[0],
            first.sampling_ratio,
            first.aligned,
        )


class PortableDeformConv(DeformConv):
    def forward(self, x: Tensor, offset: Tensor) -> Tensor:
        return _deform(self, x, offset, None)


class PortableModulatedDeformConv(ModulatedDeformConv):
    def forward(self, x: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        return _deform(self, x, offset, mask.float().contiguous())


def _deform(conv: Any, x: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
    """Detectron2's kernels need a GPU, contiguous maps and one precision. torchvision's is used."""
    with full_precision(x):
        inputs = x.float().contiguous(), offset.float().contiguous(), conv.weight, conv.bias
        x = deform_conv2d(*inputs, conv.stride, conv.padding, conv.dilation, mask)
    x = x if conv.norm is None else conv.norm(x)
    return x if conv.activation is None else conv.activation(x)


FAST_FORMS: dict[type, type] = {
    Conv2d: FastConv2d,
    DeformConv: PortableDeformConv,
    ModulatedDeformConv: PortableModulatedDeformConv,
    ROIPooler: FastPooler,
    RPN: FastRPN,
    DefaultAnchorGenerator: CachedAnchorGenerator,
    nn.Linear: Linear,
}


def _in_float32(module: nn.Module, inputs: Any, heatmaps: Tensor) -> Tensor:
    """Detectron2 computes keypoints' coordinates in the heatmaps' precision."""
    return heatmaps.float()


def accelerate(model: nn.Module) -> nn.Module:
    """Switch the model's layers to their fast forms, in place. It trains and saves as before."""
    for name, module in model.named_modules():
        if type(module) is nn.Conv2d and winograd.is_plain_3x3(module):
            module.__class__ = FastConv2d
            vars(module).update(norm=None, activation=None)
        elif type(module) in FAST_FORMS:
            module.__class__ = FAST_FORMS[type(module)]
        if name.endswith("keypoint_head.score_lowres"):
            module.register_forward_hook(_in_float32)
        # The keypoint loss cannot take channels-last logits.
        if isinstance(module, nn.Conv2d) and "keypoint_head" not in name:
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
    return model
