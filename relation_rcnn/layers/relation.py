"""The object relation module.

Shapes: N objects, of which the first K are keys; H relations; `...` is any batch shape.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from .attention import Attention
from .geometry import BoxPairs, GeometricWeights, unary_embedding
from .precision import full_precision
from .products import Linear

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
        self, features: Tensor, boxes: Tensor | BoxPairs, hidden: Tensor | None = None
    ) -> Tensor:
        """
        Args:
            features: (..., N, dim).
            boxes: (..., N, 4) as x1, y1, x2, y2. With `BoxPairs(boxes, K)`, objects after the
                first K ask but are never attended to.
            hidden: (..., N, K), True for the pairs that do not relate.

        No gradient flows into `boxes`.
        """
        attention, value = self._project(features, boxes, hidden)
        with full_precision(features):
            gathered = attention.gather(value)
        return features + gathered.transpose(-2, -3).flatten(-2).to(features.dtype)

    def attention(self, features: Tensor, boxes: Tensor | BoxPairs, rows: Tensor) -> Tensor:
        """The weights (H, len(rows), K) with which the objects `rows` of one image attend."""
        attention, _ = self._project(features, boxes, None)
        with full_precision(features):
            return attention.weights(rows)

    def _project(
        self, features: Tensor, boxes: Tensor | BoxPairs, hidden: Tensor | None
    ) -> tuple[Attention, Tensor]:
        pairs = boxes if isinstance(boxes, BoxPairs) else BoxPairs(boxes)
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
        # W_V comes before the weighted sum, which is then H times narrower than in the paper.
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
        geometry = None
        if self.geometry is not None:
            # Near its clamp, the gradient of the geometry needs more digits than bfloat16 has.
            exact = torch.promote_types(dtype, torch.float32) if torch.is_grad_enabled() else dtype
            geometry = GeometricWeights.factor(self.geometry, pairs, exact)
        return Attention(query * key_dim**-0.5, key, geometry, hidden), value
