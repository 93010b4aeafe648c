"""The paper's geometric features. Boxes are x1, y1, x2, y2, and `...` is any batch shape."""

import torch
from torch import Tensor, nn

from .float32 import at_least_float32

MIN_SIDE = 1e-2  # pixels; gives a box with no area a finite logarithm
MIN_DISTANCE = 1e-3
POSITION_SCALE = 100.0
MIN_WEIGHT = 1e-6  # the floor of a geometric weight, where the paper has a ReLU


def relative_embedding(queries: Tensor, keys: Tensor, dim: int) -> Tensor:
    """E_G of Eq. 5, for boxes (..., Q, 4) and (..., K, 4): (..., Q, K, dim)."""
    query_centre, query_size = centres_and_sizes(queries.unsqueeze(-2))
    key_centre, key_size = centres_and_sizes(keys.unsqueeze(-3))
    distance = ((query_centre - key_centre).abs() / query_size).clamp(min=MIN_DISTANCE)
    position = torch.cat([distance, query_size / key_size], dim=-1).log()
    return sinusoid(POSITION_SCALE * position, dim // 4).flatten(-2)


def unary_embedding(boxes: Tensor, dim: int) -> Tensor:
    """(..., 4) -> (..., dim): each box's x, y, w and h, in pixels, embedded alone."""
    return sinusoid(torch.cat(centres_and_sizes(boxes), dim=-1), dim // 4).flatten(-2)


def sinusoid(values: Tensor, dim: int) -> Tensor:
    """(...) -> (..., dim): each value's sines, then its cosines."""
    angles = values.unsqueeze(-1) * frequencies(dim // 2, values)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def frequencies(count: int, like: Tensor) -> Tensor:
    """(count,): from 1 down towards 1/1000, with the type and device of `like`."""
    return 1000.0 ** -(torch.arange(count, dtype=like.dtype, device=like.device) / count)


def centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """(..., 4) -> (..., 2) and (..., 2), with no gradient."""
    low, high = at_least_float32(boxes.detach()).chunk(2, dim=-1)
    return (low + high) / 2, (high - low).clamp(min=MIN_SIDE)


@torch.no_grad()
def init_local(layer: nn.Linear) -> None:
    """Set W_G and b_G so that the relations start at reaches from one object to the whole image.

    The slowest sine falls with distance, and a slow cosine peaks where two sizes agree.
    """
    weight = layer.weight.zero_().unflatten(1, (4, 2, -1))
    weight[:, :2, 0, -1] = -1.0
    weight[:, 2:, 1, weight.shape[-1] * 5 // 8] = 1.0
    layer.bias.copy_(-2.6 + 4.0 * torch.linspace(0, 1, layer.out_features) ** 2)
