"""Backbones: any timm network under FPN, and the paper's ResNet with a narrowed res5."""

import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from fvcore.nn.weight_init import c2_msra_fill
from torch import Tensor, nn

from ..errors import InputError

STRIDES = {"res2": 4, "res3": 8, "res4": 16, "res5": 32}


class TimmBackbone(Backbone):
    """A timm network with frozen batch norm, whose stages are named as ResNet's are.

    Args:
        freeze_at: as for Detectron2's ResNet: 1 freezes the stem, 2 also res2, and so on.
    """

    def __init__(
        self, name: str, *, pretrained: bool, freeze_at: int = 0, freeze_depthwise: bool = False
    ) -> None:
        import timm  # slow to import, and most configs do not need it
        from timm.layers import freeze_batch_norm_2d

        super().__init__()
        tag_known = "." not in name or name in timm.list_pretrained()
        if ":" in name or not timm.is_model(name) or not tag_known:
            raise InputError(f"MODEL.TIMM.NAME is {name!r}, which is not one of timm's models.")
        unsuited = InputError(
            f"MODEL.TIMM.NAME is {name!r}, which does not give channels-first maps of any size at "
            "strides 8 to 32. Take a convolutional network, such as convnext_atto or resnet18."
        )
        if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
            raise unsuited
        self.net = freeze_batch_norm_2d(
            timm.create_model(name, pretrained=pretrained, features_only=True)
        )
        info = self.net.feature_info
        level = {stride: index for index, stride in enumerate(info.reduction())}
        self._levels = {key: level[stride] for key, stride in STRIDES.items() if stride in level}
        channels_first = getattr(self.net, "output_fmt", "NCHW") == "NCHW"
        if not (channels_first and {8, 16, 32} <= set(level)):
            raise unsuited
        self._out_features = list(self._levels)
        self._out_feature_strides = STRIDES
        self._out_feature_channels = {key: info.channels()[i] for key, i in self._levels.items()}
        self._freeze(freeze_at, freeze_depthwise)

    def _freeze(self, freeze_at: int, depthwise: bool) -> None:
        stride = 1
        for module in self.net.modules():
            if isinstance(module, nn.Conv2d | nn.MaxPool2d) and module.stride not in (1, (1, 1)):
                step = module.stride if isinstance(module.stride, int) else module.stride[0]
                stride *= step
            early = freeze_at > 0 and stride <= 2**freeze_at
            grouped = isinstance(module, nn.Conv2d) and 1 < module.groups == module.in_channels
            if early or (depthwise and grouped):
                for parameter in module.parameters(recurse=False):
                    parameter.requires_grad = False

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = self.net(images)
        return {name: maps[index] for name, index in self._levels.items()}


@BACKBONE_REGISTRY.register()
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    bottom_up = TimmBackbone(
        cfg.MODEL.TIMM.NAME,
        pretrained=cfg.MODEL.TIMM.PRETRAINED and not cfg.MODEL.WEIGHTS,
        freeze_at=cfg.MODEL.BACKBONE.FREEZE_AT,
        freeze_depthwise=cfg.MODEL.TIMM.FREEZE_DEPTHWISE,
    )
    return FPN(
        bottom_up=bottom_up,
        in_features=cfg.MODEL.FPN.IN_FEATURES,
        out_channels=cfg.MODEL.FPN.OUT_CHANNELS,
        norm=cfg.MODEL.FPN.NORM,
        top_block=LastLevelMaxPool(),
        fuse_type=cfg.MODEL.FPN.FUSE_TYPE,
    )


class ReducedResNet(Backbone):
    """A ResNet with one more output, "reduced": res5 after a 1x1 convolution and a ReLU."""

    def __init__(self, resnet: Backbone, channels: int) -> None:
        super().__init__()
        self.bottom_up = resnet
        res5 = resnet.output_shape()["res5"]
        self.reduce = Conv2d(res5.channels, channels, kernel_size=1, activation=F.relu)
        c2_msra_fill(self.reduce)
        self._shape = ShapeSpec(channels=channels, stride=res5.stride)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        maps = self.bottom_up(images)
        return {**maps, "reduced": self.reduce(maps["res5"])}

    def output_shape(self) -> dict[str, ShapeSpec]:
        return {**self.bottom_up.output_shape(), "reduced": self._shape}


@BACKBONE_REGISTRY.register()
def build_reduced_resnet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    return ReducedResNet(build_resnet_backbone(cfg, input_shape), cfg.MODEL.REDUCED_CHANNELS)
