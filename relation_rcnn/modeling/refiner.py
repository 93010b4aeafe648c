"""The refiner: between the box head and the post-processor, it corrects and rescores boxes.

Shapes: N proposals of one image, of which R are refined; K classes; C channels of the maps.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from ..layers.candidates import least_covered
from ..layers.crops import crop_maps, crop_pixels
from ..layers.float32 import full_precision
from ..layers.predictions import Predictions
from ..layers.refiner_network import MAP_SIDE, PIXEL_SIDE, Correction, RefinerNetwork, shifted
from ..paths import PIXEL_REFINER

UNREFINED_IOU = 0.25  # taken for a box that is not refined, so that refined ones come first


class ImageFeatures(NamedTuple):
    """What the refiner sees of one image."""

    pixels: Tensor  # (1, 3, H, W), the model's normalised and padded input
    maps: list[Tensor]  # (1, C, H, W) each, finest first


class BoxRefiner(nn.Module):
    """Moves the edges of an image's likeliest boxes, and scores each s0 x the root of its IoU.

    It is the identity until it is fitted to a finished detector, as `upgrade` and the end of
    `train` do. Its parameters take no part in the detector's own training.

    Args:
        channels, strides: of the maps that the box head pools from.
        pixel_std, input_format: the model's, by which the pixels are turned back into RGB.
        threshold: a box is refined if its score, lowered by its overlap with better boxes, is
            above this.

    Attributes:
        fitted: 1 once it is fitted to the detector as that is now, else 0.
        step_size: the share of each predicted offset that is applied.
    """

    fitted: Tensor
    step_size: Tensor
    pixel_std: Tensor

    @configurable
    def __init__(
        self,
        *,
        channels: int,
        strides: Sequence[int],
        pixel_std: Sequence[float] = (1.0, 1.0, 1.0),
        input_format: str = "BGR",
        threshold: float = 0.03,
    ) -> None:
        super().__init__()
        self.network = RefinerNetwork(channels).requires_grad_(False)
        self.strides, self.threshold, self.bgr = list(strides), threshold, input_format == "BGR"
        self.register_buffer("fitted", torch.zeros(()))
        self.register_buffer("step_size", torch.ones(()))
        self.register_buffer("pixel_std", torch.tensor(list(pixel_std)), persistent=False)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        shapes = [input_shape[name] for name in cfg.MODEL.ROI_HEADS.IN_FEATURES]
        return {
            "channels": shapes[0].channels,
            "strides": [shape.stride for shape in shapes],
            "pixel_std": cfg.MODEL.PIXEL_STD,
            "input_format": cfg.INPUT.FORMAT,
            "threshold": cfg.MODEL.REFINER.THRESH,
        }

    def load_pretrained(self) -> None:
        """Take the packaged weights of the layers that read pixels."""
        weights = torch.load(PIXEL_REFINER, map_location="cpu", weights_only=True)
        self.network.load_state_dict(self.network.state_dict() | weights)

    def forward(self, predictions: Predictions, image: ImageFeatures) -> Predictions:
        """The predictions with `iou` set. Call it once `fitted` is.

        A refined row has one box for all of its classes.
        """
        if not (torch.jit.is_tracing() or len(predictions.scores)):
            return predictions
        with full_precision(predictions.scores):
            chosen = least_covered(predictions, self.threshold)
        correction = self.correct(image, predictions.corner, chosen.boxes)
        boxes = shifted(chosen.boxes, self.step_size * correction.offsets, predictions.corner)
        boxes = boxes[:, None].expand(-1, predictions.boxes.shape[1], -1)
        iou = torch.full_like(predictions.scores[:, 0], UNREFINED_IOU)
        iou = iou.index_put([chosen.rows], correction.iou_logits.sigmoid())
        return predictions._replace(
            boxes=predictions.boxes.index_put([chosen.rows], boxes),
            scores=predictions.scores * iou.sqrt()[:, None],
            iou=iou,
        )

    def correct(self, image: ImageFeatures, corner: Tensor, boxes: Tensor) -> Correction:
        """The network's output for `boxes` (R, 4) in an image of width and height `corner`."""
        pixels, maps = self.crops(image, corner, boxes)
        return self.network(pixels, self.network.reduce(maps))

    def crops(self, image: ImageFeatures, corner: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """The pixels (R, 3, 48, 48) and the maps (R, C, 12, 12) around `boxes` (R, 4)."""
        with full_precision(boxes):
            unit = self.pixel_std[:, None, None]
            pixels = crop_pixels(image.pixels.float(), corner, boxes, PIXEL_SIDE, unit)
            maps = crop_maps(image.maps, self.strides, boxes, MAP_SIDE)
        return pixels[:, [2, 1, 0]] if self.bgr else pixels, maps
