"""Inference-only forms of a model's layers: weights cast once, and neighbours fused."""

import math
from typing import Any

import torch
from detectron2.modeling import FPN, GeneralizedRCNN
from detectron2.modeling.backbone.resnet import BottleneckBlock
from detectron2.modeling.roi_heads import FastRCNNConvFCHead, StandardROIHeads
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from detectron2.structures import Boxes, ImageList
from torch import Tensor, nn

from ..layers import RelationModule
from ..modeling import BoxRefiner, RelationBoxHead, RelationCascadeROIHeads, RelationROIHeads
from .convnext import ChannelNorm, FusedConvNeXtBlock
from .fast_layers import FastPooler
from .packed_layers import FusedConv, PackedLinear, is_plain_convolution

# A subclass may use the pooled features, or the layers' weights, in ways of its own.
KNOWN_HEADS = (
    *(StandardROIHeads, CascadeROIHeads, FastRCNNConvFCHead),
    *(RelationROIHeads, RelationCascadeROIHeads, RelationBoxHead),
)


class ChannelsLastRCNN(GeneralizedRCNN):
    """Keeps the pixels interleaved, as they are in a file and as the convolutions take them."""

    def preprocess_image(self, inputs: list[dict[str, Any]]) -> ImageList:
        images = [item["image"].to(self.device).permute(1, 2, 0) for item in inputs]
        sizes = [(image.shape[0], image.shape[1]) for image in images]
        multiple = max(self.backbone.size_divisibility, 1)
        padded = (math.ceil(max(sides) / multiple) * multiple for sides in zip(*sizes))
        batch = self.pixel_mean.new_zeros(len(images), *padded, images[0].shape[2])
        for image, (height, width), place in zip(images, sizes, batch):
            mean, std = (x.flatten().repeat(width) for x in (self.pixel_mean, self.pixel_std))
            place[:height, :width].flatten(1).copy_(image.flatten(1)).sub_(mean).div_(std)
        return ImageList(batch.permute(0, 3, 1, 2), sizes)


class FusedBottleneck(BottleneckBlock):
    def forward(self, x: Tensor) -> Tensor:
        inner = self.conv2(self.conv1(x))
        return self.conv3(inner, x if self.shortcut is None else self.shortcut(x))


class IdleRelationModule(RelationModule):
    """An untrained module, which is the identity because its value layer is zero."""

    def forward(self, features: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return features


class ChannelsLastPooler(FastPooler):
    """Gives (R, S, S, C), for a head whose first layer's columns are in that order."""

    def forward(self, maps: list[Tensor], boxes: list[Boxes]) -> Tensor:
        return self.pool(maps, boxes).permute(0, 2, 3, 1)


@torch.no_grad()
def fuse(model: GeneralizedRCNN, precision: torch.dtype) -> None:
    """Change an accelerated model in place. It can no longer be trained, saved or moved."""
    if any(isinstance(module, FusedConv) for module in model.modules()):
        return
    other_padding = any(getattr(model.backbone, "padding_constraints", {}).values())
    if type(model) is GeneralizedRCNN and not other_padding:
        model.__class__ = ChannelsLastRCNN
    for name, part in model.named_children():
        if name in ("backbone", "proposal_generator"):
            _fuse_trunk(part, precision)
        elif hasattr(part, "box_head"):
            _fuse_box_head(part, precision)
            if getattr(part, "refiner", None) is not None:
                fuse_refiner(part.refiner, precision)


@torch.no_grad()
def fuse_refiner(refiner: BoxRefiner, precision: torch.dtype) -> None:
    """As `fuse`, for a refiner alone."""
    _fuse_trunk(refiner.network, precision)
    fc: Any = PackedLinear(refiner.network.fc, precision)
    refiner.network.fc = fc


def _fuse_trunk(parent: nn.Module, precision: torch.dtype) -> None:
    replaced: dict[nn.Module, nn.Module] = {}
    for name, module in list(parent.named_children()):
        # A stage's first block must not write over its input, which may be an output too.
        overwrite = isinstance(parent, nn.Sequential) and name.isdigit() and name != "0"
        if FusedConvNeXtBlock.can_replace(module):
            replaced[module] = FusedConvNeXtBlock(module, precision, overwrite)
        elif isinstance(module, nn.LayerNorm) and ChannelNorm.can_replace(module):
            replaced[module] = ChannelNorm(module, precision)
        elif isinstance(module, nn.Conv2d) and is_plain_convolution(module):
            replaced[module] = FusedConv(module, precision)
        else:
            _fuse_trunk(module, precision)
            if type(module) is BottleneckBlock and (overwrite or module.shortcut is not None):
                _fuse_bottleneck(module)
        setattr(parent, name, replaced.get(module, module))
    if isinstance(parent, FPN):  # it calls its convolutions through lists of its own
        for convs in (parent.lateral_convs, parent.output_convs):
            convs[:] = [replaced.get(conv, conv) for conv in convs]


def _fuse_bottleneck(block: BottleneckBlock) -> None:
    if all(isinstance(part, FusedConv) for part in block.children()):
        block.__class__ = FusedBottleneck
        block.conv1.activation = block.conv2.activation = block.conv3.activation = "relu"


def _fuse_box_head(roi_heads: Any, precision: torch.dtype) -> None:
    heads = roi_heads.box_head
    heads = list(heads) if isinstance(heads, nn.ModuleList) else [heads]  # a cascade's, or one
    if not all(type(part) in KNOWN_HEADS for part in (roi_heads, *heads)):
        return
    pooler = roi_heads.box_pooler
    if type(pooler) is FastPooler and not any(head.conv_norm_relus for head in heads):
        pooler.__class__ = ChannelsLastPooler
        for head in heads:
            weight, head.spatial_dims = head.fcs[0].weight, (1, 2)
            weight.data = weight.unflatten(1, (-1, *pooler.output_size)).movedim(1, -1).flatten(1)

    for head in heads:
        head.fcs = [PackedLinear(fc, precision) for fc in head.fcs]
        for number, fc in enumerate(head.fcs, 1):
            setattr(head, f"fc{number}", fc)
    for module in roi_heads.box_head.modules():
        if isinstance(module, RelationModule):
            _fuse_relation(module, precision)


def _fuse_relation(module: RelationModule, precision: torch.dtype) -> None:
    if not (module.value.weight.any() or module.value.bias.any()):
        module.__class__ = IdleRelationModule
    for name in ("query", "key", "value"):
        setattr(module, name, PackedLinear(getattr(module, name), precision))
