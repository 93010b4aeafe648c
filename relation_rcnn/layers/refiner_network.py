"""The refiner's network, which looks again at a box. It is this project's addition to the paper.

Shapes: R boxes; B bins for each edge's offset; C channels of the detector's maps.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import generalized_box_iou_loss

from .boxes import iou, pairwise_iou
from .constants import constant
from .float32 import at_least_float32, full_precision

PIXEL_SIDE, MAP_SIDE = 48, 12  # of the crops
BINS, REACH = 13, 0.3  # an edge moves by at most this share of its box's side
MIN_IOU = 0.4  # a box that overlaps no object this much is not trained on
DROPOUT = 0.1


class Correction(NamedTuple):
    offsets: Tensor  # (R, 4), of x1, y1, x2 and y2, as shares of the box's sides
    edge_logits: Tensor  # (R, 4, B); `offsets` are the means of these distributions
    iou_logits: Tensor  # (R,), of the corrected box's IoU with its object
    features: Tensor  # (R, 256)

    @classmethod
    def of(cls, edge_logits: Tensor, iou_logits: Tensor, features: Tensor) -> "Correction":
        return cls(
            edge_logits.softmax(dim=2) @ _bins(edge_logits), edge_logits, iou_logits, features
        )


class RefinerNetwork(nn.Module):
    """From crops around a box, predicts each edge's offset and the corrected box's IoU.

    It knows no classes. All but the layers that read the detector's maps can be pretrained.

    Args:
        map_channels: C, or 0 to read pixels alone.
    """

    def __init__(self, map_channels: int = 0) -> None:
        super().__init__()
        shapes = (3, 32, 5, 2), (32, 64, 3, 2), (64, 64, 3, 1), (64, 64, 3, 1)
        self.convs = nn.ModuleList(
            nn.Conv2d(*shape, padding=shape[2] // 2)
            for shape in (*shapes, (64, 96, 3, 2), (96, 96, 3, 1))
        )
        self.fc = nn.Linear(96 * (MAP_SIDE // 2) ** 2, 256)
        self.predictor = nn.Linear(256, 4 * BINS + 1)
        nn.init.zeros_(self.predictor.weight)
        nn.init.zeros_(self.predictor.bias)
        if map_channels:
            self.reduce = nn.Conv2d(map_channels, 48, 1, bias=False)
            self.norm = nn.GroupNorm(4, 48)
            self.join = nn.Conv2d(48, 64, 1)
            nn.init.normal_(self.join.weight, std=0.02)

    def forward(self, pixels: Tensor, maps: Tensor | None = None) -> Correction:
        """
        Args:
            pixels: (R, 3, 48, 48), from `crop_pixels` on an RGB image.
            maps: (R, 48, 12, 12), crops of the maps after `reduce`. That layer is linear, so it
                may run before cropping or after.
        """
        stem, down, first, second, further_down, last = self.convs
        x = down(stem(pixels.contiguous(memory_format=torch.channels_last)).relu_())
        if maps is not None:
            x = x + self.join(self.norm(maps))
        x = x.relu()
        x = (x + second(first(x).relu_())).relu_()
        x = further_down(x).relu_()
        x = (x + last(x)).relu_().permute(0, 2, 3, 1).flatten(1)
        features = at_least_float32(self.fc(F.dropout(x, DROPOUT, self.training))).relu()
        with full_precision(features):
            logits = self.predictor(features)
            return Correction.of(logits[:, :-1].reshape(-1, 4, BINS), logits[:, -1], features)


def shifted(boxes: Tensor, offsets: Tensor, corner: Tensor) -> Tensor:
    """Boxes (R, 4) moved by `offsets` (R, 4), within an image of width and height `corner`."""
    return (boxes + offsets * _sides(boxes)).clamp(min=0).minimum(torch.cat([corner, corner]))


def target_offsets(boxes: Tensor, objects: Tensor) -> tuple[Tensor, Tensor]:
    """The offsets (R, 4) to the one of `objects` (G > 0, 4) that each overlaps most; that IoU."""
    overlap, nearest = pairwise_iou(boxes, objects).max(dim=1)
    return (objects[nearest] - boxes) / _sides(boxes), overlap


def refiner_loss(correction: Correction, wanted: Tensor) -> Tensor:
    """GIoU and distribution losses on the edges, and cross-entropy on the IoU.

    Only boxes on objects are given, so the predicted IoU judges fit and leaves the question of
    whether there is an object to the detector. A small dataset's objects would be memorised.

    Args:
        wanted: (R, 4), from `target_offsets`.
    """
    unit = constant([0, 0, 1, 1], wanted)
    corrected, truth = unit + correction.offsets, unit + wanted
    distance = (wanted.clamp(-REACH, REACH)[..., None] - _bins(wanted)).abs()
    two_bins = (1 - distance * (BINS - 1) / (2 * REACH)).clamp(min=0)
    edges = -(two_bins * correction.edge_logits.log_softmax(dim=2)).sum(dim=2).mean()
    quality = F.binary_cross_entropy_with_logits(
        correction.iou_logits, iou(corrected.detach(), truth)
    )
    return 2 * generalized_box_iou_loss(corrected, truth, "mean") + 0.25 * edges + quality


def _bins(like: Tensor) -> Tensor:
    return torch.linspace(-REACH, REACH, BINS, dtype=like.dtype, device=like.device)


def _sides(boxes: Tensor) -> Tensor:
    sides = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1)
    return torch.cat([sides, sides], dim=1)
