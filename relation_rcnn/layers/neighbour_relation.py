import torch.nn.functional as F
from torch import Tensor, nn


class NeighbourRelation(nn.Module):
    """A relation module in which each object attends only to its J most overlapping neighbours.

    Query, key and the pair's overlap cues meet in one hidden layer. It gives the attention
    weights and is also what they average, so an object learns how it overlaps, not only whom.
    """

    def __init__(self, dim: int, num_relations: int, key_dim: int, pair_dim: int) -> None:
        super().__init__()
        self.query = nn.Linear(dim, key_dim)
        self.key = nn.Linear(dim, key_dim, bias=False)
        self.geometry = nn.Linear(pair_dim, key_dim, bias=False)
        self.attention = nn.Linear(key_dim, num_relations, bias=False)
        self.value = nn.Linear(num_relations * key_dim, dim)

    def forward(self, features: Tensor, neighbours: Tensor, real: Tensor, pairs: Tensor) -> Tensor:
        """
        Args:
            features: (G, M, dim).
            neighbours: (G, M, J), indices into the G x M objects.
            real: (G, M, J), False for padding.
            pairs: (G, M, J, pair_dim).
        """
        keys = F.embedding(neighbours, self.key(features).flatten(0, 1))
        hidden = (self.query(features).unsqueeze(-2) + keys + self.geometry(pairs)).relu()
        logits = self.attention(hidden).masked_fill(~real[..., None], -1e4)
        weights = logits.softmax(dim=-2).transpose(-1, -2)
        return features + self.value((weights @ hidden).flatten(-2))
