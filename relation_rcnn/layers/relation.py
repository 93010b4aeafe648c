"""The object relation module.

Shapes: N objects, of which the first K are keys; H relations; `...` is any batch shape.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..errors import InputError
from .geometry import geometry_bias, unary_embedding
from .linear import Linear

GEOMETRIES = ("relative", "unary", "none")

# Query-key pairs worked on at once: what stays in a CPU's cache, or keeps a GPU busy.
CPU_TILE = 2**16
GPU_TILE = 2**21


class RelationModule(nn.Module):
    """Adds to each object's feature what it gathers from the others, by appearance and geometry.

    The value layer starts at zero, so a new module is the identity.

    Args:
        dim: d_f, the width of the features.
        num_relations: N_r, the number of attention heads. It must divide `dim`.
        key_dim: d_k, the width of one relation's queries and keys.
        geometry_dim: d_g, the width of the geometric embedding; a multiple of 8.
        geometry: "relative", or the paper's ablations "unary" and "none".
        normalize: standardize the input, the queries and the keys, which bounds the appearance
            logits. Without it, Adam grows them until the geometry no longer counts.
    """

    def __init__(
        self,
        dim: int,
        num_relations: int = 16,
        key_dim: int = 64,
        geometry_dim: int = 64,
        geometry: str = "relative",
        normalize: bool = False,
    ) -> None:
        super().__init__()
        if geometry not in GEOMETRIES:
            raise InputError(f"GEOMETRY is {geometry!r}; it must be one of {GEOMETRIES}.")
        if num_relations < 1 or dim % num_relations:
            raise InputError(f"NUM_RELATIONS ({num_relations}) must divide the width ({dim}).")
        if geometry_dim < 8 or geometry_dim % 8:
            raise InputError(f"GEOMETRY_DIM ({geometry_dim}) must be a multiple of 8.")
        self.num_relations = num_relations
        self.normalize = normalize
        self.unary = geometry == "unary"
        self.query = Linear(dim, num_relations * key_dim)
        self.key = Linear(dim, num_relations * key_dim)
        self.value = Linear(dim, dim)
        self.geometry = nn.Linear(geometry_dim, num_relations) if geometry == "relative" else None
        self.init_weights()

    def init_weights(self) -> None:
        for layer in self.children():
            assert isinstance(layer, nn.Linear)
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.bias)
        nn.init.zeros_(self.value.weight)

    def forward(
        self,
        features: Tensor,
        boxes: Tensor,
        num_keys: int | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """
        Args:
            features: (..., N, dim).
            boxes: (..., N, 4) as x1, y1, x2, y2. No gradient flows into them.
            num_keys: K; objects after the first K ask but are never attended to. Default: N.
            bias: added to the attention logits; broadcasts to (..., H, N, K).
        """
        query, key, value = self._project(features, boxes, num_keys)
        key_boxes = boxes[..., :num_keys, :]
        if torch.jit.is_tracing():  # a traced loop would fix N
            gathered = self._attend(value, query, key, boxes, key_boxes, bias)
        else:
            gathered = self._attend_in_tiles(query, key, value, boxes, key_boxes, bias)
        return features + gathered.transpose(-2, -3).flatten(-2)

    def attention(self, features: Tensor, boxes: Tensor, rows: Tensor) -> Tensor:
        """The weights (H, len(rows), N) with which the objects `rows` of one image attend."""
        query, key, _ = self._project(features, boxes, None)
        return self._weights(query[:, rows], key, boxes[rows], boxes, None)

    def _project(self, features: Tensor, boxes: Tensor, num_keys: int | None) -> list[Tensor]:
        if self.normalize:
            features = F.layer_norm(features, [self.value.in_features])
        if self.unary:
            features = features + unary_embedding(boxes, features.shape[-1]).to(features.dtype)
        keys = features[..., :num_keys, :]
        # W_V comes before the weighted sum, which is then H times narrower than in the paper.
        heads = self.num_relations
        query, key, value = (
            layer(x).unflatten(-1, (heads, layer.out_features // heads))
            for layer, x in ((self.query, features), (self.key, keys), (self.value, keys))
        )
        if self.normalize:
            query, key = (F.layer_norm(x, [self.key.out_features // heads]) for x in (query, key))
        return [x.transpose(-2, -3) for x in (query, key, value)]

    def _attend_in_tiles(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        boxes: Tensor,
        key_boxes: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        """Attend for a few queries at a time. Backward recomputes each tile, so none is kept."""
        pairs_a_row = max(key_boxes.numel() // 4, 1)
        rows = max((CPU_TILE if query.is_cpu else GPU_TILE) // pairs_a_row, 32)
        key, value = key.transpose(-1, -2).contiguous().transpose(-1, -2), value.contiguous()
        queries = query.split(rows, dim=-2)
        biases = [None] * len(queries) if bias is None else bias.split(rows, dim=-2)
        tiles = []
        for tile_query, tile_boxes, tile_bias in zip(queries, boxes.split(rows, dim=-2), biases):
            args = value, tile_query, key, tile_boxes, key_boxes, tile_bias
            if torch.is_grad_enabled():
                tiles.append(checkpoint(self._attend, *args, use_reentrant=False))
            else:
                tiles.append(self._attend(*args))
        return torch.cat(tiles, dim=-2)

    def _attend(self, value: Tensor, *args: Any) -> Tensor:
        return self._weights(*args) @ value

    def _weights(
        self, query: Tensor, key: Tensor, boxes: Tensor, key_boxes: Tensor, bias: Tensor | None
    ) -> Tensor:
        # Written out: with a bias, scaled_dot_product_attention takes twice as long in bfloat16.
        logits = (query * query.shape[-1] ** -0.5) @ key.transpose(-1, -2)
        if self.geometry is not None:
            logits += geometry_bias(boxes, key_boxes, self.geometry)
        return (logits if bias is None else logits.add_(bias)).softmax(dim=-1)
