"""The paper's layers in the authors' order of operations: the speed benchmark's baseline."""

import torch
from torch import Tensor

from relation_rcnn.layers import DuplicateRemoval, RelationModule
from relation_rcnn.layers.geometry import relative_embedding, sinusoid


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
    assert network.rank and network.appearance
    scores, rows = scores.T.topk(count, dim=1)
    x = network.appearance(features)[rows] + network.rank(
        sinusoid(torch.arange(count).to(scores), 1024)
    )
    x = relation(network.relation, x, relative_embedding(boxes[rows], boxes[rows], 64)).relu()
    return scores * network.classifier(x).sigmoid().mean(dim=-1)
