"""The size at which a model sees an image. PyTorch and the ONNX graph both take it from here."""

import torch
from detectron2.config import CfgNode
from torch import Tensor


def input_size(sides: Tensor, options: CfgNode, zoom: float = 1.0) -> Tensor:
    """The resized height and width (2,) of an image with these `sides` (2,).

    Args:
        options: the config's INPUT node.
        zoom: a factor on the test size.
    """
    sides = sides.double()
    scale: Tensor | float = zoom
    if options.MIN_SIZE_TEST and options.MAX_SIZE_TEST:
        short, long = (sides.new_tensor(options[f"{end}_SIZE_TEST"]) for end in ("MIN", "MAX"))
        scale = zoom * torch.minimum(short / sides.min(), long / sides.max())
    rounding = 0.5 if options.RESIZE == "detectron2" else 0.0
    return (sides * scale + rounding).clamp(min=1).long()


def scale_of(height: int, width: int, options: CfgNode) -> float:
    """The factor by which an image of this size is resized."""
    return int(input_size(torch.tensor([height, width]), options).max()) / max(height, width)
