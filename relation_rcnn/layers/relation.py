"""The object relation module, with the numbers of the paper's equations.

Shapes: N objects, of which the first K are keys; H relations; `...` is any batch shape.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..kernels.products import Linear
from .float32 import full_precision
from .geometry import MIN_WEIGHT, relative_embedding, unary_embedding
from .tiled.attention import MASKED, tiled_attention
from .tiled.factors import BoxPairs

GEOMETRIES = ("relative", "unary", "none")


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
        tiled: compute the same result several times as fast, in memory that grows with N and
            not N x K. With False, the equations run as they are written here.
    """

    def __init__(
        self,
        dim: int,
        num_relations: int = 16,
        key_dim: int = 64,
        geometry_dim: int = 64,
        geometry: str = "relative",
        normalize: bool = False,
        tiled: bool = True,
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
        self.tiled = tiled
        self.unary = geometry == "unary"
        self.query = Linear(dim, num_relations * key_dim)
        self.key = Linear(dim, num_relations * key_dim)
        self.value = Linear(dim, dim)
        self.geometry = nn.Linear(geometry_dim, num_relations) if geometry == "relative" else None
        for layer in self.children():
            assert isinstance(layer, nn.Linear)
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.zeros_(layer.bias)
        nn.init.zeros_(self.value.weight)

    def forward(
        self, features: Tensor, boxes: Tensor | BoxPairs, attention_mask: Tensor | None = None
    ) -> Tensor:
        """
        Args:
            features: (..., N, dim).
            boxes: (..., N, 4) as x1, y1, x2, y2; no gradient flows into them. With
                `BoxPairs(boxes, K)`, objects after the first K are queries but not keys.
            attention_mask: (..., N, K), True where a query may not attend to a key.

        Returns:
            The new features, (..., N, dim).
        """
        pairs = boxes if isinstance(boxes, BoxPairs) else BoxPairs(boxes)
        query, key, value = self._project(features, pairs)
        with full_precision(features):
            if self.tiled:
                gathered = tiled_attention(query, key, value, self.geometry, pairs, attention_mask)
            else:
                weights = self._weights(query, key, pairs.boxes, pairs.key_boxes, attention_mask)
                gathered = weights @ value  # Eq. 2: f_R = sum over keys of w (W_V f)
        concatenated = gathered.transpose(-2, -3).flatten(-2)
        return features + concatenated.to(features.dtype)  # Eq. 6

    def _weights(
        self,
        query: Tensor,
        key: Tensor,
        query_boxes: Tensor,
        key_boxes: Tensor,
        mask: Tensor | None,
    ) -> Tensor:
        """The relation weights w, (..., H, N, K)."""
        logits = query @ key.transpose(-1, -2) / key.shape[-1] ** 0.5  # Eq. 4: w_A
        if self.geometry is not None:
            embedding = relative_embedding(query_boxes, key_boxes, self.geometry.in_features)
            geometric = self.geometry(embedding.to(self.geometry.weight))
            geometric = geometric.clamp(min=MIN_WEIGHT).movedim(-1, -3)  # Eq. 5: w_G
            logits = logits + geometric.log()
        if mask is not None:
            logits = logits.masked_fill(mask.unsqueeze(-3), MASKED)
        return logits.softmax(dim=-1).to(query.dtype)  # Eq. 3: w_G exp(w_A), over its sum

    def attention(self, features: Tensor, boxes: Tensor | BoxPairs, rows: Tensor) -> Tensor:
        """The weights (H, len(rows), K) with which the objects `rows` of one image attend."""
        pairs = boxes if isinstance(boxes, BoxPairs) else BoxPairs(boxes)
        query, key, _ = self._project(features, pairs)
        with full_precision(features):
            return self._weights(query[:, rows], key, pairs.boxes[rows], pairs.key_boxes, None)

    def _project(self, features: Tensor, pairs: BoxPairs) -> tuple[Tensor, Tensor, Tensor]:
        """W_Q f (..., H, N, d_k), W_K f (..., H, K, d_k) and W_V f (..., H, K, dim / H)."""
        if not torch.jit.is_tracing() and pairs.boxes.shape != (*features.shape[:-1], 4):
            raise InputError(
                f"Features of shape {tuple(features.shape)} need one box each, "
                f"not boxes of shape {tuple(pairs.boxes.shape)}."
            )
        if self.normalize:
            features = F.layer_norm(features, [self.value.in_features])
        if self.unary:
            features = features + unary_embedding(pairs.boxes, features.shape[-1]).to(features)
        keys = features[..., : pairs.num_keys, :]
        heads, key_dim = self.num_relations, self.key.out_features // self.num_relations
        query, key, value = (
            layer(x).unflatten(-1, (heads, layer.out_features // heads))
            for layer, x in ((self.query, features), (self.key, keys), (self.value, keys))
        )
        if self.normalize:
            query, key = (F.layer_norm(x, [key_dim]) for x in (query, key))
        # float16 cannot hold the smallest weights.
        dtype = torch.float32 if value.dtype == torch.float16 else value.dtype
        query, key, value = (
            x.to(dtype).transpose(-2, -3).contiguous() for x in (query, key, value)
        )
        return query, key, value
