"""Noticing values that are not finite, before the RPN or the ROI heads drop their rows."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import InputError

# The parts whose outputs become scores, boxes, masks and keypoints.
LAST_LAYERS = re.compile(
    r"head|proposal_generator\.rpn_head|roi_heads\.(box_predictor(\.\d+)?|refiner"
    r"|postprocessor\.network|mask_head\.predictor|keypoint_head\.score_lowres)"
)


class NotFinite(InputError):
    """A model gave an infinity or NaN."""


def watch_for_overflow(model: nn.Module) -> None:
    """From now on, the model raises `NotFinite` where it would have lost detections."""
    # A ReLU that is fused into a convolution turns NaN into 0, so their inputs are checked too.
    for name, weight in model.state_dict().items():
        if weight.is_floating_point() and not weight.sum().isfinite():
            raise NotFinite(f"The weights {name} are not finite: training has probably diverged.")
    model.get_submodule("backbone").register_forward_pre_hook(_check)
    for name, module in model.named_modules():
        if LAST_LAYERS.fullmatch(name):
            watch_output(module)


def watch_output(module: nn.Module) -> None:
    """From now on, the module raises `NotFinite` if its output is not finite."""
    module.register_forward_hook(_check)


def _check(module: nn.Module, *values: Any) -> None:
    """Checks a forward hook's outputs, or a pre-hook's inputs."""
    if not torch.as_tensor(sum(_sums(values[-1]))).isfinite():
        raise NotFinite(
            "The model's outputs are not finite, even in float32. Its weights are damaged, its "
            "training diverged, or MODEL.PIXEL_MEAN and MODEL.PIXEL_STD do not suit it."
        )


def _sums(outputs: Any) -> Iterator[Tensor]:
    if isinstance(outputs, Tensor):
        yield outputs.sum(dtype=torch.float32)
    elif isinstance(outputs, list | tuple):
        for part in outputs:
            yield from _sums(part)
