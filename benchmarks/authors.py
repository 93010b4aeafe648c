"""The paper's layers in the authors' order of operations: a baseline, and the tests' oracle."""

from typing import Any

import torch
from torch import Tensor

from relation_rcnn.layers import DuplicateRemoval, RelationModule

SETTINGS: dict[str, Any] = {
    "dim": 128,
    "num_relations": 16,
    "key_dim": 64,
    "geometry": "relative",
    "rank": "rank",
    "safe_start": False,
}


def embed(values: Tensor, count: int) -> Tensor:
    angles = values[..., None] / 1000 ** (torch.arange(count).to(values) / count)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def pair_embedding(boxes: Tensor, dim: int = 64) -> Tensor:
    """(..., N, 4) -> (..., N, N, dim)."""
    centre, size = (boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]
    distance = (centre.unsqueeze(-2) - centre.unsqueeze(-3)).abs() / size.unsqueeze(-2)
    ratio = size.unsqueeze(-2) / size.unsqueeze(-3)
    position = torch.cat([distance.clamp(min=1e-3), ratio], dim=-1).log()
    return embed(100 * position, dim // 8).flatten(-2)


def relation(module: RelationModule, features: Tensor, embedding: Tensor) -> Tensor:
    """Weights times whole features first, and W_V after."""
    assert module.geometry is not None
    heads, linear = module.num_relations, torch.nn.functional.linear
    query, key = (
        linear(features, layer.weight, layer.bias).unflatten(-1, (heads, -1)).transpose(-2, -3)
        for layer in (module.query, module.key)
    )
    geometry = module.geometry(embedding).clamp(min=1e-6).log().movedim(-1, -3)
    weights = (query @ key.transpose(-1, -2) / key.shape[-1] ** 0.5 + geometry).softmax(dim=-1)
    gathered = (weights.flatten(-3, -2) @ features).unflatten(-2, (heads, -1))
    value = module.value.weight.unflatten(0, (heads, -1))
    out = torch.einsum("...hnd,hed->...nhe", gathered, value).flatten(-2)
    return features + out + module.value.bias


def duplicate_removal(
    network: DuplicateRemoval, boxes: Tensor, scores: Tensor, features: Tensor, count: int = 100
) -> Tensor:
    """Final scores (K, count), from `count` candidates in every class."""
    assert isinstance(network.relation, RelationModule) and network.rank and network.appearance
    scores, rows = scores.T.topk(count, dim=1)
    x = network.appearance(features)[rows] + network.rank(
        embed(torch.arange(count).to(scores), 512)
    )
    x = relation(network.relation, x, pair_embedding(boxes[rows])).relu()
    return scores * network.classifier(x).sigmoid().mean(dim=-1)
