"""The paper's geometric features.

Shapes: Q queries, K keys, H relations, F = d_g / 8 frequencies; `...` is any batch shape.
Boxes are x1, y1, x2, y2.
"""

import torch
from torch import Tensor, nn

from .precision import at_least_float32, full_precision

MIN_SIDE = 1e-2  # pixels; gives a box with no area a finite logarithm
MIN_DISTANCE = 1e-3
MIN_WEIGHT = 1e-6
POSITION_SCALE = 100.0


def frequencies(count: int, like: Tensor) -> Tensor:
    return 1000.0 ** -(torch.arange(count, dtype=like.dtype, device=like.device) / count)


def sinusoid(values: Tensor, dim: int) -> Tensor:
    """(...) -> (..., dim): each value's sines, then its cosines."""
    angles = values.unsqueeze(-1) * frequencies(dim // 2, values)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    low, high = at_least_float32(boxes.detach()).chunk(2, dim=-1)
    return (low + high) / 2, (high - low).clamp(min=MIN_SIDE)


def unary_embedding(boxes: Tensor, dim: int) -> Tensor:
    """(..., 4) -> (..., dim): each box's x, y, w and h, in pixels, embedded alone."""
    return sinusoid(torch.cat(centres_and_sizes(boxes), dim=-1), dim // 4).flatten(-2)


def geometry_bias(queries: Tensor, keys: Tensor, layer: nn.Linear) -> Tensor:
    """log max(W_G E + b_G, 1e-6) for boxes (..., Q, 4) and (..., K, 4), as (..., H, Q, K).

    Only the two distance terms of E are computed for each pair. The size terms depend on
    log w_i - log w_j, so the angle-difference identities make them a product of a factor for
    each query and a factor for each key.
    """
    with full_precision(queries):
        centre, size = centres_and_sizes(queries)
        key_centre, key_size = centres_and_sizes(keys)
        weight = layer.weight.to(centre.dtype).unflatten(1, (4, 2, -1))  # H, term, sin|cos, F
        omega = POSITION_SCALE * frequencies(weight.shape[-1], centre)

        angle = (size.log()[..., None] * omega).unsqueeze(-3)  # ..., Q, 1, 2, F
        sin, cos = angle.sin(), angle.cos()
        w_sin, w_cos = weight[:, 2:].unbind(2)
        query_factor = torch.cat([w_cos * sin - w_sin * cos, w_sin * sin + w_cos * cos], dim=-1)
        key_factor = sinusoid(POSITION_SCALE * key_size.log(), 2 * weight.shape[-1])
        g = query_factor.flatten(-2).flatten(-3, -2) @ key_factor.flatten(-2).transpose(-1, -2)

        offset = centre[..., None] - key_centre.transpose(-1, -2).contiguous().unsqueeze(-3)
        distance = (offset.abs_() / size[..., None]).clamp_(min=MIN_DISTANCE).log_()
        angle = (distance.unsqueeze(-2) * omega[:, None]).flatten(-3, -2)  # ..., Q, 2F, K
        shape = (*angle.shape[:-2], weight.shape[0], angle.shape[-1])  # ..., Q, H, K
        angle = angle.flatten(0, -3)
        w_sin, w_cos = weight[:, :2].transpose(1, 2).flatten(2).unbind(1)
        g = g.reshape(angle.shape[0], shape[-2], shape[-1])
        g.baddbmm_(w_sin.expand(angle.shape[0], -1, -1), angle.sin())
        g.baddbmm_(w_cos.expand(angle.shape[0], -1, -1), angle.cos_())
        g += layer.bias[:, None]
        return g.clamp_(min=MIN_WEIGHT).log_().reshape(shape).transpose(-2, -3)


@torch.no_grad()
def init_local(layer: nn.Linear) -> None:
    """Set W_G and b_G so that the relations start at reaches from one object to the whole image.

    The slowest sine falls with distance, and a slow cosine peaks where two sizes agree.
    """
    weight = layer.weight.zero_().unflatten(1, (4, 2, -1))
    weight[:, :2, 0, -1] = -1.0
    weight[:, 2:, 1, weight.shape[-1] * 5 // 8] = 1.0
    layer.bias.copy_(-2.6 + 4.0 * torch.linspace(0, 1, layer.out_features) ** 2)
