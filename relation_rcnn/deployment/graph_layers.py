"""Forms of a model's layers that have the same results, and are faster in an ONNX runtime.

Shapes: R boxes; C channels; S bins a side.
"""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.layers import ROIAlign
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn

from ..layers.constants import constant
from ..layers.crops import extents_of, level_by_level
from ..speed.convnext import FusedConvNeXtBlock, fold_scales
from ..speed.proposals import FastRPN
from ..speed.roi_align import axis_weights, bins_of
from .operators import FirstSurvivors, PoolWindows


class GraphRPN(FastRPN):
    """For one image. Its NMS stops when it has enough proposals."""

    def predict_proposals(
        self,
        anchors: list[Boxes],
        logits: list[Tensor],
        deltas: list[Tensor],
        image_sizes: list[tuple[int, int]],
    ) -> list[Instances]:
        (size,) = image_sizes
        boxes, best = self.decode_best(anchors, logits, deltas)
        corner = constant([size[1], size[0]] * 2, boxes)
        boxes, scores = boxes[0].clamp(min=0).minimum(corner), torch.cat(best, dim=1)[0]
        levels = torch.cat([torch.full_like(each, i) for i, each in enumerate(best)], dim=1)[0]
        rows = ((boxes[:, 2:] - boxes[:, :2]).amin(dim=1) > self.min_box_size).nonzero()[:, 0]
        apart = boxes + (levels * (corner.max() + 1))[:, None]  # no two levels' boxes overlap
        count = torch.tensor([self.post_nms_topk[False]])
        rows = rows[FirstSurvivors.apply(apart[rows], scores[rows], count, self.nms_thresh)]
        return [Instances(size, proposal_boxes=Boxes(boxes[rows]), objectness_logits=scores[rows])]


class GraphPooler(ROIPooler):
    """RoIAlign for one image, as two matrix products on the window of the map under each box.

    ONNX Runtime's own operator reads one channel at a time, and takes ten times as long.
    """

    def forward(self, maps: list[Tensor], boxes: list[Boxes]) -> Tensor:
        first, size = self.level_poolers[0], self.output_size[0]
        levels = assign_boxes_to_levels(
            boxes, self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
        ).clamp(0, len(maps) - 1)
        scales = torch.tensor([pooler.spatial_scale for pooler in self.level_poolers])
        corners = boxes[0].tensor * scales[levels][:, None]
        start, step, samples, taps = bins_of(corners, size, first.sampling_ratio, first.aligned)
        most: Any = taps.max()  # traced, so not a plain integer
        extents = extents_of(maps, levels)[levels].int()
        windows = _windows(*axis_weights(start, step, samples, extents, most, size))

        def pool(level: int, rows: Tensor) -> Tensor:
            pixels = maps[level].permute(0, 2, 3, 1)
            pooled = PoolWindows.apply(pixels, *(each[rows] for each in windows))
            return pooled.reshape(-1, size, size, int(maps[0].shape[1]))

        return level_by_level(pool, levels, len(maps)).permute(0, 3, 1, 2)


def _windows(index: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """The arguments of `PoolWindows`, from the results of `axis_weights`."""
    index, weight = index.permute(3, 0, 1, 2).long(), weight.permute(3, 0, 1, 2)
    starts = index[:, :, 0, 0]
    index = (index - starts[..., None, None]) * (weight > 0).long()
    sides = index.amax(dim=(2, 3)) + 1
    longest: Any = sides.max()
    dense = weight.new_zeros(*weight.shape[:3], longest).scatter_add(3, index, weight)
    places = starts[:, [1, 0]], (starts + sides)[:, [1, 0]]
    return *places, dense[:, 1], sides[:, 1:], dense[:, 0], sides[:, :1]


class GraphConvNeXtBlock(nn.Module):
    """timm's block, with the channels last from its norm on, and its scales in the weights."""

    conv_dw: nn.Conv2d
    norm: nn.LayerNorm
    mlp: Any

    def forward(self, x: Tensor) -> Tensor:
        expand, reduce = self.mlp.fc1, self.mlp.fc2
        rows = self.conv_dw(x).permute(0, 2, 3, 1)
        rows = F.layer_norm(rows, self.norm.normalized_shape, eps=self.norm.eps)
        rows = F.gelu(F.linear(rows, expand.weight.flatten(1), expand.bias))
        rows = F.linear(rows, reduce.weight.flatten(1), reduce.bias)
        return (x.permute(0, 2, 3, 1) + rows).permute(0, 3, 1, 2)


@torch.no_grad()
def use_graph_layers(model: nn.Module) -> None:
    """Switch the model's layers to these forms, in place. It is then only fit to be traced."""
    module: Any
    for module in model.modules():
        if type(module) is RPN:
            module.__class__ = GraphRPN
        elif type(module) is ROIPooler and isinstance(module.level_poolers[0], ROIAlign):
            module.__class__ = GraphPooler
        elif FusedConvNeXtBlock.can_replace(module):
            fold_scales(module)
            module.__class__ = GraphConvNeXtBlock
