"""The parts of a C4 model's ROI heads, in which ResNet's last stage runs on each pooled region."""

from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_mask_head
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.roi_heads import FastRCNNOutputLayers, Res5ROIHeads
from torch import Tensor, nn

from ..errors import InputError
from .box_head import RelationBoxHead


def is_c4(cfg: CfgNode) -> bool:
    """Whether the box head has no layers of its own, as in Detectron2's C4 configs."""
    head = cfg.MODEL.ROI_BOX_HEAD
    known = head.NAME in ("", "FastRCNNConvFCHead", "RelationBoxHead")
    return known and not (head.NUM_FC or head.NUM_CONV)


class MeanBoxHead(RelationBoxHead):
    """A C4 model's box head: each region's mean feature, then all of the relation modules.

    Args:
        channels: of res5's output.
        num_modules, options: as for `RelationBoxHead`.
    """

    def __init__(self, channels: int, *, num_modules: Sequence[int] = (), **options: Any) -> None:
        layers = {"conv_dims": [], "fc_dims": [channels], "num_modules": [sum(num_modules)]}
        super().__init__(ShapeSpec(channels=channels, height=1, width=1), **options | layers)
        del self.fc1
        self.fcs = [nn.Identity()]

    def forward(self, x: Tensor, boxes: list[Tensor], num_keys: Sequence[int | None]) -> Tensor:
        return super().forward(x.mean(dim=(2, 3), keepdim=True), boxes, num_keys)


def c4_parts(cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
    """Arguments for `RelationROIHeads`, with the parameter names of `Res5ROIHeads`."""
    names, head = cfg.MODEL.ROI_HEADS.IN_FEATURES, cfg.MODEL.ROI_BOX_HEAD
    res4_channels = 4 * cfg.MODEL.RESNETS.RES2_OUT_CHANNELS
    if [input_shape[name].channels for name in names] != [res4_channels] or cfg.MODEL.KEYPOINT_ON:
        raise InputError(
            "With MODEL.ROI_BOX_HEAD.NUM_FC and NUM_CONV both 0, this is a C4 model, which pools "
            "from res4 alone and has no keypoint head."
        )
    res5, channels = Res5ROIHeads._build_res5_block(cfg)
    side = head.POOLER_RESOLUTION
    shape = ShapeSpec(channels=channels, height=side, width=side)
    options = RelationBoxHead.from_config(cfg, shape) if head.NAME == "RelationBoxHead" else {}
    options.pop("input_shape", None)
    box_head = MeanBoxHead(channels, **options)
    scales = [1 / input_shape[names[0]].stride]
    parts = {
        "res5": res5,
        "box_in_features": names,
        "box_pooler": ROIPooler(side, scales, head.POOLER_SAMPLING_RATIO, head.POOLER_TYPE),
        "box_head": box_head,
        "box_predictor": FastRCNNOutputLayers(cfg, box_head.output_shape),
    }
    if cfg.MODEL.MASK_ON:
        parts |= {"mask_in_features": names, "mask_head": build_mask_head(cfg, shape)}
    return parts
