"""A detector as one traceable function, from an image of any size to its final detections.

Shapes: M detections; S, the side of the mask head's output; K keypoints.
"""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import shapes_to_tensor
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import Boxes, ImageList
from torch import Tensor, nn

from ..inference.exported.onnx_file import KEYPOINTS, MASKS, OUTPUTS
from ..inference.resizing import input_size
from ..modeling.roi_heads import run_box_head
from .operators import FindKeypoints, Resize


class WholeDetector(nn.Module):
    """(H, W, 3) uint8 BGR -> boxes (M, 4) in the image's pixels, scores (M,), classes (M,).

    Masks (M, S, S) and keypoints (M, K, 3) follow, if the model has those heads.

    Attributes:
        outputs: the names of these.
    """

    def __init__(self, cfg: CfgNode, model: GeneralizedRCNN) -> None:
        super().__init__()
        self.model = model
        self.input = cfg.INPUT
        self.outputs = OUTPUTS + [MASKS] * cfg.MODEL.MASK_ON + [KEYPOINTS] * cfg.MODEL.KEYPOINT_ON

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        heads = self.model.roi_heads
        original = shapes_to_tensor(image.shape[:2])
        size = input_size(original, self.input)
        images, features, predictions = run_box_head(self.model, self._prepare(image, size))
        found = heads.postprocessor(heads.refine(images, features, [predictions])[0])

        corner = original.float()[[1, 0, 1, 0]]
        scale = corner / size.float()[[1, 0, 1, 0]]
        boxes = (found.boxes * scale).clamp(min=0).minimum(corner)
        outputs = [boxes, found.scores, found.classes]
        if MASKS in self.outputs:
            outputs.append(_masks(heads, features, _not_empty(found.boxes), found.classes))
        if KEYPOINTS in self.outputs:
            keypoints = _keypoints(heads, features, _not_empty(found.boxes))
            outputs.append(keypoints * F.pad(scale[:2], [0, 1], value=1.0))
        keep = ((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])).nonzero()[:, 0]
        return tuple(output[keep] for output in outputs)

    def _prepare(self, image: Tensor, size: Tensor) -> ImageList:
        model = self.model
        pixels = image[None] if self.input.RESIZE == "detectron2" else image[None].float()
        pixels = Resize.apply(pixels, torch.cat([torch.tensor([1]), size, torch.tensor([3])]))
        pixels = pixels.permute(0, 3, 1, 2)
        pixels = pixels[:, [2, 1, 0]] if self.input.FORMAT == "RGB" else pixels
        pixels = (pixels.float() - model.pixel_mean) / model.pixel_std
        multiple = max(model.backbone.size_divisibility, 1)
        padding: Any = (multiple - size % multiple) % multiple  # traced, so not plain integers
        return ImageList(F.pad(pixels, [0, padding[1], 0, padding[0]]), [size])


def _not_empty(rows: Tensor) -> Tensor:
    """The rows, or one of zeros if there are none: not every operator takes an empty tensor."""
    count = shapes_to_tensor(rows.shape[:1])[0]
    return torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])[: count.clamp(min=1)]


# Detectron2's own heads split their results by the number of detections, which a trace would fix.


def _masks(heads: Any, features: dict[str, Tensor], boxes: Tensor, classes: Tensor) -> Tensor:
    pooled = heads.mask_pooler([features[name] for name in heads.mask_in_features], [Boxes(boxes)])
    logits = heads.mask_head.layers(pooled)
    count, height, width = map(int, logits.shape[1:])
    rows = torch.arange(classes.shape[0]) * count + classes.clamp(max=count - 1)  # 0 if agnostic
    return logits.reshape(-1, height, width)[rows].sigmoid()


def _keypoints(heads: Any, features: dict[str, Tensor], boxes: Tensor) -> Tensor:
    maps = [features[name] for name in heads.keypoint_in_features]
    heatmaps = heads.keypoint_head.layers(heads.keypoint_pooler(maps, [Boxes(boxes)]))
    return FindKeypoints.apply(heatmaps, boxes)
