"""A detector as one traceable function, from an image of any size to its final boxes."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import shapes_to_tensor
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import ImageList
from torch import Tensor, nn

from ..inference.resizing import input_size
from ..modeling.roi_heads import predict_boxes

OPSET = 18  # the first whose Resize can antialias


class _Resize(torch.autograd.Function):
    """Bilinear resizing. The tracing exporter has no rule of its own for antialiasing."""

    @staticmethod
    def forward(ctx: Any, image: Tensor, shape: Tensor, antialias: bool) -> Tensor:
        return F.interpolate(image, shape[2:].tolist(), mode="bilinear", antialias=antialias)

    @staticmethod
    def symbolic(graph: Any, image: Any, shape: Any, antialias: bool) -> Any:
        nothing = graph.op("prim::Constant").setType(torch._C.OptionalType.ofTensor())
        options = {"antialias_i": int(antialias), "exclude_outside_i": int(antialias)}
        resized = graph.op("Resize", image, nothing, nothing, shape, mode_s="linear", **options)
        return resized.setType(image.type().with_sizes([1, 3, None, None]))


class WholeDetector(nn.Module):
    """(H, W, 3) uint8 BGR -> boxes (M, 4) in the image's pixels, scores (M,), classes (M,)."""

    def __init__(self, cfg: CfgNode, model: GeneralizedRCNN) -> None:
        super().__init__()
        self.model = model
        self.input = cfg.INPUT
        self.rgb = cfg.INPUT.FORMAT == "RGB"
        self.like_pillow = cfg.INPUT.RESIZE == "detectron2"

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        model = self.model
        original = shapes_to_tensor(image.shape[:2])
        size = input_size(original, self.input)
        pixels = image.permute(2, 0, 1)[None].float()
        pixels = _Resize.apply(pixels, torch.cat([torch.tensor([1, 3]), size]), self.like_pillow)
        pixels = pixels.round() if self.like_pillow else pixels
        pixels = pixels[:, [2, 1, 0]] if self.rgb else pixels
        pixels = (pixels - model.pixel_mean) / model.pixel_std
        multiple = max(model.backbone.size_divisibility, 1)
        padding: Any = (multiple - size % multiple) % multiple  # traced, so not plain integers
        images = ImageList(F.pad(pixels, [0, padding[1], 0, padding[0]]), [size])

        found = model.roi_heads.postprocessor(predict_boxes(model, images))
        corner = original.float()[[1, 0, 1, 0]]
        boxes = (found.boxes * (corner / size.float()[[1, 0, 1, 0]])).clamp(min=0).minimum(corner)
        keep = ((boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])).nonzero()[:, 0]
        return boxes[keep], found.scores[keep], found.classes[keep]
