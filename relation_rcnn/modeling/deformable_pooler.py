"""The deformable detector's box pooler.

Shapes: B images; R boxes of them all; C channels; S bins a side.
"""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor, nn

from ..errors import InputError
from ..layers.deformable_pooling import deformable_roi_align
from ..layers.float32 import full_precision

OFFSET_SCALE = 0.1  # γ of Dai et al.


class DeformableROIPooler(nn.Module):
    """Pools each box, predicts an offset for each bin from that, and pools again at the offsets.

    It is called as `ROIPooler` is, and equals that with "ROIAlignV2" until it is trained.

    Args:
        channels: C.
        output_size: S.
        scales: each map's size over the image's, finest first.
        sampling_ratio: the samples along each side of a bin.
    """

    @configurable
    def __init__(
        self, *, channels: int, output_size: int, scales: Sequence[float], sampling_ratio: int = 4
    ) -> None:
        super().__init__()
        self.plain = ROIPooler(output_size, scales, sampling_ratio, "ROIAlignV2")
        self.scales, self.sampling_ratio = list(scales), sampling_ratio
        self.offset = nn.Linear(channels * output_size**2, 2 * output_size**2)
        nn.init.zeros_(self.offset.weight)
        nn.init.zeros_(self.offset.bias)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        head = cfg.MODEL.ROI_BOX_HEAD
        if head.POOLER_TYPE != "ROIAlignV2" or head.POOLER_SAMPLING_RATIO < 1:
            raise InputError(
                "MODEL.ROI_BOX_HEAD.DEFORMABLE_POOLING needs POOLER_TYPE ROIAlignV2 and a "
                "POOLER_SAMPLING_RATIO above 0, such as the paper's 4."
            )
        shapes = [input_shape[name] for name in cfg.MODEL.ROI_HEADS.IN_FEATURES]
        return {
            "channels": shapes[0].channels,
            "output_size": head.POOLER_RESOLUTION,
            "scales": [1 / shape.stride for shape in shapes],
            "sampling_ratio": head.POOLER_SAMPLING_RATIO,
        }

    def forward(self, maps: list[Tensor], boxes: list[Boxes]) -> Tensor:
        """(R, C, S, S), from `maps`, (B, C, H, W) each, and each image's `boxes`."""
        with full_precision(maps[0]):
            maps = [level.to(self.offset.weight.dtype) for level in maps]
            plain = self.plain(maps, boxes)
            offsets = OFFSET_SCALE * self.offset(plain.flatten(1))
        offsets = offsets.reshape(offsets.shape[0], 2, *self.plain.output_size)
        # One image is not split, since a trace would fix its count.
        images = offsets.split([len(each) for each in boxes]) if len(boxes) > 1 else [offsets]
        return torch.cat(
            [
                self._pool([level[index : index + 1] for level in maps], *image)
                for index, image in enumerate(zip(boxes, images))
            ]
        )

    def _pool(self, maps: list[Tensor], boxes: Boxes, offsets: Tensor) -> Tensor:
        plain = self.plain
        canonical = plain.canonical_box_size, plain.canonical_level
        levels = assign_boxes_to_levels([boxes], plain.min_level, plain.max_level, *canonical)
        levels = levels.clamp(0, len(maps) - 1)  # a box that is not finite has no level
        rows = [(levels == level).nonzero()[:, 0] for level in range(len(maps))]
        pooled = [
            deformable_roi_align(
                level, scale * boxes.tensor[own], offsets[own], self.sampling_ratio
            )
            for level, scale, own in zip(maps, self.scales, rows)
        ]
        return torch.cat(pooled)[torch.cat(rows).argsort()]
