"""The relation module's attention, a tile of queries at a time, forward and backward.

The weights are softmax(q . k) * max(g, 1e-6), normalised after the sum over values. That is the
paper's formula with no logarithm of g. Autocast must be off.

Shapes: N queries, Q of them in a tile; K keys; H relations; `...` is any batch shape.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...kernels.clamp import clamp_gradient
from ...kernels.products import Multiplier
from ..float32 import at_least_float32, full_precision
from ..geometry import MIN_WEIGHT
from .factors import BoxPairs, GeometricWeights

MASKED = -1e4  # the logit of a masked pair; finite, so that a query with no key left is not NaN

# Query-key pairs worked on at once: what stays in a CPU's cache, or keeps a GPU busy.
CPU_TILE = 2**15
GPU_TILE = 2**21
MIN_ROWS = 16


def tiled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    geometry: nn.Linear | None,
    pairs: BoxPairs,
    mask: Tensor | None,
) -> Tensor:
    """Eqs. 2 to 5, on the tensors of `RelationModule.forward`: (..., H, N, d_v)."""
    factors = None
    if geometry is not None:
        dtype = value.dtype
        if torch.is_grad_enabled():  # near the clamp, its gradient needs more digits than bfloat16
            dtype = torch.promote_types(dtype, torch.float32)
        factors = GeometricWeights.factor(geometry, pairs, dtype)
    return Attention(query * key.size(-1) ** -0.5, key, factors, mask).gather(value)


class Attention:
    """
    Args:
        query: (..., H, N, d_k), already divided by sqrt(d_k).
        key: (..., H, K, d_k), of the same type, as the values must be.
        mask: (..., N, K), True where a query may not attend to a key.
    """

    def __init__(
        self, query: Tensor, key: Tensor, geometry: GeometricWeights | None, mask: Tensor | None
    ) -> None:
        self.query, self.key, self.geometry, self.mask = query, key, geometry, mask
        self._times_keys = Multiplier(key.transpose(-1, -2))

    def gather(self, value: Tensor) -> Tensor:
        """Each query's weighted mean (..., H, N, d_v) of the values (..., H, K, d_v)."""
        if torch.jit.is_tracing():  # a traced loop would fix N
            weights = self.unnormalised(slice(None))
            return weights / weights.sum(dim=-1, keepdim=True) @ value
        if not torch.is_grad_enabled():
            return self.in_tiles(value)[0]
        # The gradient is a difference of values, which half precision loses beside their mean.
        mean = value.detach().mean(dim=-2, keepdim=True).nan_to_num()
        learned = (self.geometry.distance, self.geometry.query) if self.geometry else (None, None)
        return mean + _Recomputed.apply(self, value - mean, self.query, self.key, *learned)

    def in_tiles(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """As `gather` but with no gradient, and each query's sum of unnormalised weights."""
        times_values = Multiplier(value.contiguous())
        output = value.new_empty(*self.query.shape[:-1], value.shape[-1])
        total = value.new_empty(*self.query.shape[:-1], 1)
        for rows in self.tiles():
            weights = self.unnormalised(rows)
            output[..., rows, :] = times_values(weights)
            total[..., rows, :] = weights.sum(dim=-1, keepdim=True)
        total.clamp_(min=MIN_WEIGHT)  # it is less only where there are no keys
        return output.div_(total), total

    def unnormalised(self, rows: slice) -> Tensor:
        weights = self.appearance(rows)
        if self.geometry is None:
            return weights
        g = _clamped(self.geometry.tile(rows)[0], weights.dtype)
        return weights * g if torch.is_grad_enabled() else weights.mul_(g)

    def appearance(self, rows: slice) -> Tensor:
        logits = self._times_keys(self.query[..., rows, :])
        if self.mask is not None:
            logits.masked_fill_(self.mask[..., None, rows, :], MASKED)
        if logits.is_contiguous():
            return logits.softmax(dim=-1)
        return logits.transpose(-2, -3).softmax(dim=-1).transpose(-2, -3)  # saves a copy

    def tiles(self) -> list[slice]:
        count, pairs_a_row = self.query.shape[-2], self.key[..., 0, :, 0].numel()
        rows = max((CPU_TILE if self.query.is_cpu else GPU_TILE) // max(pairs_a_row, 1), MIN_ROWS)
        if count <= 3 * rows:
            return [slice(None)]
        return [slice(start, start + rows) for start in range(0, count, rows)]


def _clamped(g: Tensor, dtype: torch.dtype) -> Tensor:
    """max(g, 1e-6), in place, from (..., Q, H, K) to (..., H, Q, K)."""
    return g.clamp_(min=MIN_WEIGHT).to(dtype).transpose(-2, -3)


class _Recomputed(torch.autograd.Function):
    """Keeps nothing for each pair: the backward pass makes each tile's weights again."""

    @staticmethod
    def forward(ctx: Any, attention: Attention, value: Tensor, *learned: Tensor | None) -> Tensor:
        """`learned`: the tensors in `attention` that get gradients, as `backward` orders them."""
        output, total = attention.in_tiles(value)
        ctx.attention = attention
        ctx.save_for_backward(value, output, total)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("A relation module has no second derivative.")
        value, output, total = ctx.saved_tensors
        with full_precision(gradient):
            return None, *_gradients(ctx.attention, value.contiguous(), output, gradient / total)


def _gradients(
    attention: Attention, value: Tensor, output: Tensor, gradient: Tensor
) -> tuple[Tensor | None, ...]:
    """Those of the value, the query, the key, and the geometry's distance and query factors.

    `gradient` is that of the weighted sums, before they are divided.
    """
    query, key, geometry = attention.query, attention.key, attention.geometry
    gradient = gradient.contiguous()
    times_keys, times_values = Multiplier(key), Multiplier(value.transpose(-1, -2))
    d_query = torch.empty_like(query)
    d_key, d_value = (at_least_float32(torch.zeros_like(x)) for x in (key, value))
    d_distance = d_query_factor = None
    if geometry is not None:
        d_distance, d_query_factor = map(torch.zeros_like, (geometry.distance, geometry.query))
    through_total = (gradient * output).sum(dim=-1, keepdim=True)

    for rows in attention.tiles():
        weights = attention.appearance(rows)
        d_logits = times_values(gradient[..., rows, :])
        d_logits.sub_(through_total[..., rows, :]).mul_(weights)
        if geometry is not None and d_distance is not None and d_query_factor is not None:
            g, terms = geometry.tile(rows)
            # d_logits is still the gradient of the clamped g.
            d_g = clamp_gradient(d_logits.transpose(-2, -3).to(g.dtype), g, MIN_WEIGHT)
            d_distance += (d_g @ terms.transpose(-1, -2)).flatten(0, -3).sum(dim=0)
            d_rows = d_g.flatten(-3, -2) @ geometry.key.transpose(-1, -2)
            d_query_factor[..., rows, :, :] = d_rows.unflatten(-2, g.shape[-3:-1])
            g = _clamped(g, weights.dtype)
            weights *= g
            d_logits *= g
        d_query[..., rows, :] = times_keys(d_logits)
        d_key += d_logits.transpose(-1, -2) @ query[..., rows, :]
        d_value += weights.transpose(-1, -2) @ gradient[..., rows, :]
    return d_value, d_query, d_key, d_distance, d_query_factor
