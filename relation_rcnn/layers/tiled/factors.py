"""Eq. 5's geometric weights in factors, from which any rows of them can be computed.

Shapes: N objects, of which the first K are keys and Q are in a tile; H relations;
F = d_g / 8 frequencies; `...` is any batch shape. Boxes are x1, y1, x2, y2.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..geometry import MIN_DISTANCE, POSITION_SCALE, centres_and_sizes, frequencies, sinusoid

MAX_KEPT = 2**17  # pairs whose embedding is small enough to keep


class BoxPairs:
    """Boxes (..., N, 4), each paired with the first `num_keys` of them (default: all).

    Relation modules that are given the same instance share the distance terms, if there are
    at most MAX_KEPT pairs.
    """

    def __init__(self, boxes: Tensor, num_keys: int | None = None) -> None:
        self.boxes, self.num_keys = boxes, num_keys
        self.key_boxes = boxes[..., :num_keys, :]
        self._centres, self._sizes = centres_and_sizes(boxes)
        self._log_sizes = POSITION_SCALE * self._sizes.log()
        self._key_centres = self._centres[..., :num_keys, :].transpose(-1, -2).contiguous()
        self._kept: dict[tuple[int, torch.dtype], Tensor] = {}

    def sizes(self, count: int) -> Tensor:
        """Each box's log w and log h at `count` frequencies: (..., N, 2, sin|cos, F)."""
        return sinusoid(self._log_sizes, 2 * count).unflatten(-1, (2, count))

    def distances(self, rows: slice, count: int, dtype: torch.dtype) -> Tensor:
        """E's two distance terms at `count` frequencies: (..., Q, 4F, K)."""
        whole = rows.start is None and rows.stop is None
        if whole and (count, dtype) in self._kept:
            return self._kept[count, dtype]
        offset = self._centres[..., rows, :, None] - self._key_centres.unsqueeze(-3)
        distance = offset.abs_().div_(self._sizes[..., rows, :, None]).clamp_(min=MIN_DISTANCE)
        omega = POSITION_SCALE * frequencies(count, distance)[:, None]
        distance = distance.log_().unsqueeze(-2)
        if dtype == torch.bfloat16:  # reduce modulo 2π before the cast, which keeps 8 bits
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

    def tile(self, rows: slice) -> tuple[Tensor, Tensor]:
        """The weights (..., Q, H, K) of the queries `rows`, and their distance terms."""
        terms = self.pairs.distances(rows, self.distance.shape[1] // 4, self.distance.dtype)
        query = self.query[..., rows, :, :]
        sizes = query.flatten(-3, -2) @ self.key
        stacked = terms.flatten(0, -3)
        weights = sizes.reshape(stacked.shape[0], query.shape[-2], stacked.shape[-1])
        weights.baddbmm_(self.distance.expand(stacked.shape[0], -1, -1), stacked)
        return weights.reshape(*query.shape[:-1], stacked.shape[-1]), terms
