"""The relation module's attention, a tile of queries at a time, forward and backward.

The weights are softmax(q . k) * max(g, 1e-6), normalised after the sum over values. That is the
paper's formula with no logarithm of g. Autocast must be off, and the inputs of one type.

Shapes: N queries, Q of them in a tile; K keys; H relations; `...` is any batch shape.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .geometry import BoxPairs, GeometricWeights
from .precision import at_least_float32, full_precision
from .products import Multiplier

MIN_WEIGHT = 1e-6

# Query-key pairs worked on at once: what stays in a CPU's cache, or keeps a GPU busy.
CPU_TILE = 2**15
GPU_TILE = 2**21
MIN_ROWS = 16


class Attention:
    """
    Args:
        query: (..., H, N, d_k), already divided by sqrt(d_k).
        key: (..., H, K, d_k).
        bias: (..., H or 1, N, K), added to the logits. It gets no gradient.
    """

    def __init__(
        self, query: Tensor, key: Tensor, geometry: GeometricWeights | None, bias: Tensor | None
    ) -> None:
        self.query, self.key, self.geometry, self.bias = query, key, geometry, bias
        self._times_keys = Multiplier(key.transpose(-1, -2))

    def gather(self, value: Tensor) -> Tensor:
        """Each query's weighted mean (..., H, N, d_v) of the values (..., H, K, d_v)."""
        if torch.jit.is_tracing():  # a traced loop would fix N
            return self.weights(slice(None)) @ value
        geometry = self.geometry or (None,) * len(GeometricWeights._fields)
        return _Tiled.apply(self.query, self.key, value, self.bias, *geometry)

    def weights(self, rows: slice | Tensor) -> Tensor:
        """(..., H, Q, K), summing to 1 over the keys."""
        weights = self.unnormalised(rows)
        return weights / weights.sum(dim=-1, keepdim=True)

    def unnormalised(self, rows: slice | Tensor) -> Tensor:
        weights = self.appearance(rows)
        if self.geometry is None:
            return weights
        return weights.mul_(self.geometry.tile(rows)[0].clamp_(min=MIN_WEIGHT).transpose(-2, -3))

    def appearance(self, rows: slice | Tensor) -> Tensor:
        logits = self._times_keys(self.query[..., rows, :])
        if self.bias is not None:
            logits += self.bias[..., rows, :]
        if logits.is_contiguous():
            return logits.softmax(dim=-1)
        return logits.transpose(-2, -3).softmax(dim=-1).transpose(-2, -3)  # saves a copy

    def tiles(self) -> list[slice]:
        count, pairs_a_row = self.query.shape[-2], self.key[..., 0, :, 0].numel()
        rows = max((CPU_TILE if self.query.is_cpu else GPU_TILE) // max(pairs_a_row, 1), MIN_ROWS)
        if count <= 3 * rows:
            return [slice(None)]
        return [slice(start, start + rows) for start in range(0, count, rows)]


class _Tiled(torch.autograd.Function):
    """Keeps nothing for each pair: the backward pass makes each tile's weights again."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *geometry: Any
    ) -> Tensor:
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        attention, times_values = _assemble(query, key, bias, *geometry), Multiplier(value)
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        total = query.new_empty(*query.shape[:-1], 1)
        for rows in attention.tiles():
            weights = attention.unnormalised(rows)
            output[..., rows, :] = times_values(weights)
            total[..., rows, :] = weights.sum(dim=-1, keepdim=True)
        output /= total.clamp_(min=MIN_WEIGHT)  # it is less only where there are no keys
        *factors, ctx.pairs = geometry
        ctx.save_for_backward(value, output, total, query, key, bias, *factors)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        value, output, total, *saved = ctx.saved_tensors
        attention = _assemble(*saved, ctx.pairs)
        with full_precision(gradient):
            return _gradients(attention, value, output, (gradient / total).contiguous())


def _assemble(query: Tensor, key: Tensor, bias: Tensor | None, *geometry: Any) -> Attention:
    weights = GeometricWeights(*geometry) if isinstance(geometry[-1], BoxPairs) else None
    return Attention(query, key, weights, bias)


def _gradients(
    attention: Attention, value: Tensor, output: Tensor, gradient: Tensor
) -> tuple[Tensor | None, ...]:
    """For `_Tiled.forward`'s arguments, from the gradient of its sums before they are divided."""
    query, key, geometry = attention.query, attention.key, attention.geometry
    times_keys, times_values = Multiplier(key), Multiplier(value.transpose(-1, -2))
    d_query = torch.empty_like(query)
    d_key, d_value = (at_least_float32(torch.zeros_like(x)) for x in (key, value))
    d_distance = d_factor = None
    if geometry is not None:
        d_distance = at_least_float32(torch.zeros_like(geometry.distance))
        d_factor = torch.empty_like(geometry.query)
    through_total = (gradient * output).sum(dim=-1, keepdim=True)

    for rows in attention.tiles():
        weights = attention.appearance(rows)
        d_logits = times_values(gradient[..., rows, :])
        d_logits.sub_(through_total[..., rows, :]).mul_(weights)
        if geometry is not None and d_distance is not None and d_factor is not None:
            g, terms = geometry.tile(rows)
            # d_logits is still the gradient of the clamped g. This is ReLU's backward kernel.
            d_g = torch.ops.aten.threshold_backward.grad_input(
                d_logits.transpose(-2, -3), g, MIN_WEIGHT, grad_input=torch.empty_like(g)
            )
            d_distance += (d_g @ terms.transpose(-1, -2)).flatten(0, -3).sum(dim=0)
            d_rows = d_g.flatten(-3, -2) @ geometry.key.transpose(-1, -2)
            d_factor[..., rows, :, :] = d_rows.unflatten(-2, g.shape[-3:-1])
            g = g.clamp_(min=MIN_WEIGHT).transpose(-2, -3)
            weights *= g
            d_logits *= g
        d_query[..., rows, :] = times_keys(d_logits)
        d_key += d_logits.transpose(-1, -2) @ query[..., rows, :]
        d_value += weights.transpose(-1, -2) @ gradient[..., rows, :]
    return d_query, d_key, d_value, None, d_distance, d_factor, None, None
