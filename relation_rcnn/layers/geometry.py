"""The paper's geometric features.

Shapes: N objects, of which the first K are keys and Q are in a tile; H relations;
F = d_g / 8 frequencies; `...` is any batch shape. Boxes are x1, y1, x2, y2.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .precision import at_least_float32

MIN_SIDE = 1e-2  # pixels; gives a box with no area a finite logarithm
MIN_DISTANCE = 1e-3
POSITION_SCALE = 100.0
MAX_KEPT = 2**17  # pairs whose embedding is small enough to keep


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


class BoxPairs:
    """Boxes (..., N, 4), each paired with the first `num_keys` of them (default: all).

    Relation modules that are given the same instance share the distance terms, if there are
    at most MAX_KEPT pairs.
    """

    def __init__(self, boxes: Tensor, num_keys: int | None = None) -> None:
        self.boxes, self.num_keys = boxes, num_keys
        self._centres, self._sizes = centres_and_sizes(boxes)
        self._log_sizes = POSITION_SCALE * self._sizes.log()
        self._key_centres = self._centres[..., :num_keys, :].transpose(-1, -2).contiguous()
        self._kept: dict[tuple[int, torch.dtype], Tensor] = {}

    def sizes(self, count: int) -> Tensor:
        """Each box's log w and log h at `count` frequencies: (..., N, 2, sin|cos, F)."""
        return sinusoid(self._log_sizes, 2 * count).unflatten(-1, (2, count))

    def distances(self, rows: slice | Tensor, count: int, dtype: torch.dtype) -> Tensor:
        """E's two distance terms at `count` frequencies: (..., Q, 4F, K)."""
        whole = isinstance(rows, slice) and rows.start is None and rows.stop is None
        if whole and (count, dtype) in self._kept:
            return self._kept[count, dtype]
        offset = self._centres[..., rows, :, None] - self._key_centres.unsqueeze(-3)
        distance = offset.abs_().div_(self._sizes[..., rows, :, None]).clamp_(min=MIN_DISTANCE)
        omega = POSITION_SCALE * frequencies(count, distance)[:, None]
        distance = distance.log_().unsqueeze(-2)
        if dtype == torch.bfloat16:  # less its whole turns, an angle can take the faster sine
            turns = distance * (omega / math.tau)
            angle = turns.sub_(turns.round()).mul_(math.tau).to(dtype)
        else:
            angle = distance * omega
        terms = torch.cat([angle.sin(), angle.cos_()], dim=-2).flatten(-3, -2).to(dtype)
        if whole and terms.numel() <= MAX_KEPT * 4 * count and not torch.compiler.is_compiling():
            self._kept[count, dtype] = terms
        return terms


class GeometricWeights(NamedTuple):
    """W_G E + b_G, in factors from which any rows of it can be made.

    Only the distance terms of E are computed for each pair. The size terms depend on
    log w_i - log w_j, so the angle-difference identities make them a product of a factor for
    each query and a factor for each key.
    """

    distance: Tensor  # (H, 4F), the columns of W_G for `BoxPairs.distances`
    query: Tensor  # (..., N, H, 4F + 1), with b_G last
    key: Tensor  # (..., 4F + 1, K); constant
    pairs: BoxPairs

    @classmethod
    def factor(cls, layer: nn.Linear, pairs: BoxPairs, dtype: torch.dtype) -> "GeometricWeights":
        distance, size = layer.weight.chunk(2, dim=1)
        w_sin, w_cos = size.unflatten(1, (2, 2, -1)).chunk(2, dim=2)  # H, term, 1, F
        angles = pairs.sizes(layer.in_features // 8)
        same, swapped = (F.pad(x.flatten(-3), (0, 1), value=1.0) for x in (angles, angles.flip(-2)))
        on_same = torch.cat([torch.cat([w_cos, w_cos], 2).flatten(1), layer.bias[:, None]], dim=1)
        on_swapped = F.pad(torch.cat([-w_sin, w_sin], 2).flatten(1), (0, 1))
        query = same.unsqueeze(-2) * on_same + swapped.unsqueeze(-2) * on_swapped
        key = same[..., : pairs.num_keys, :].transpose(-1, -2)
        return cls(distance.to(dtype).contiguous(), query.to(dtype), key.to(dtype), pairs)

    def tile(self, rows: slice | Tensor) -> tuple[Tensor, Tensor]:
        """The weights (..., Q, H, K) of the queries `rows`, and their distance terms."""
        terms = self.pairs.distances(rows, self.distance.shape[1] // 4, self.distance.dtype)
        query = self.query[..., rows, :, :]
        sizes = query.flatten(-3, -2) @ self.key
        stacked = terms.flatten(0, -3)
        weights = sizes.reshape(stacked.shape[0], query.shape[-2], stacked.shape[-1])
        weights.baddbmm_(self.distance.expand(stacked.shape[0], -1, -1), stacked)
        return weights.reshape(*query.shape[:-1], stacked.shape[-1]), terms


@torch.no_grad()
def init_local(layer: nn.Linear) -> None:
    """Set W_G and b_G so that the relations start at reaches from one object to the whole image.

    The slowest sine falls with distance, and a slow cosine peaks where two sizes agree.
    """
    weight = layer.weight.zero_().unflatten(1, (4, 2, -1))
    weight[:, :2, 0, -1] = -1.0
    weight[:, 2:, 1, weight.shape[-1] * 5 // 8] = 1.0
    layer.bias.copy_(-2.6 + 4.0 * torch.linspace(0, 1, layer.out_features) ** 2)
