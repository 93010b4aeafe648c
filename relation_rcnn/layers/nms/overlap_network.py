"""The default duplicate removal network, which relates candidates by how they overlap.

Shapes: G groups of M candidates, best first; J neighbours of each; T IoU thresholds.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from ..predictions import Detections, Predictions
from ..tiled.attention import MASKED
from .duplicate_removal import PRIOR_SCALE, RankEmbedding, init_classifier
from .overlap_cues import NUM_LOCAL_CUES, NUM_PAIR_CUES, NUM_PORTABLE_CUES, describe, find_overlaps
from .rivals import Rivals

# A small dataset's appearance is memorised unless this input is weak.
APPEARANCE_NORM, APPEARANCE_DROPOUT = 2.0, 0.3


class OverlapNetwork(nn.Module):
    """Does `DuplicateRemoval`'s job, and takes its arguments, but learns from few images."""

    def __init__(
        self,
        feature_dim: int,
        *,
        dim: int = 48,
        num_relations: int = 4,
        key_dim: int = 24,
        rank: str = "none",
        appearance: bool = True,
        safe_start: bool = True,
        num_thresholds: int = 5,
    ) -> None:
        super().__init__()
        self.rank = None if rank == "none" else RankEmbedding(rank, dim)
        self.appearance = nn.Linear(feature_dim, dim) if appearance else None
        self.portable_cues = nn.Linear(NUM_PORTABLE_CUES, dim)
        self.local_cues = nn.Linear(NUM_LOCAL_CUES, dim, bias=False)
        self.relation = NeighbourRelation(dim, num_relations, key_dim, NUM_PAIR_CUES)
        self.classifier = nn.Linear(dim, num_thresholds)
        self.rivals = Rivals(dim)
        for parameter in self.local_parameters():
            nn.init.zeros_(parameter)
        self.decay_scale = init_classifier(self.classifier, safe_start)

    def forward(
        self, candidates: Detections, predictions: Predictions, rivals: Tensor | float = 0.0
    ) -> Tensor:
        """The logits (G, M, T). Of the box head's outputs, only the feature gets a gradient.

        Args:
            rivals: the output of `self.rivals`, whose shapes depend on the scores, so that it
                cannot be compiled with the rest.
        """
        overlaps = find_overlaps(candidates)
        cues = describe(candidates, overlaps, predictions)
        x = self.portable_cues(cues.portable) + self.local_cues(cues.local) + rivals
        if self.rank is not None:
            x = x + self.rank.embed(candidates)
        if self.appearance is not None:
            features = F.normalize(predictions.features[candidates.rows], dim=-1, eps=1e-3)
            features = F.dropout(APPEARANCE_NORM * features, APPEARANCE_DROPOUT, self.training)
            x = x + self.appearance(features)
        x = self.relation(x.relu(), overlaps.neighbours, overlaps.is_neighbour, cues.pairs)
        logits = self.classifier(x.relu())
        if self.decay_scale is None:
            return logits
        return logits - PRIOR_SCALE * self.decay_scale * overlaps.decay[..., None]

    def local_parameters(self) -> list[nn.Parameter]:
        """Those that tie the network to one detector. They start at zero."""
        layers = self.local_cues, self.appearance, self.rank, self.rivals
        return [parameter for layer in layers if layer for parameter in layer.parameters()]


class NeighbourRelation(nn.Module):
    """A relation module in which each object attends only to its J most overlapping neighbours.

    Query, key and the pair's overlap cues meet in one hidden layer. It gives the attention
    weights and is also what they average, so the values carry the cues too.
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

        Returns:
            The new features, (G, M, dim).
        """
        keys = F.embedding(neighbours, self.key(features).flatten(0, 1))
        hidden = (self.query(features).unsqueeze(-2) + keys + self.geometry(pairs)).relu()
        logits = self.attention(hidden).masked_fill(~real[..., None], MASKED)
        weights = logits.softmax(dim=-2).transpose(-1, -2)
        return features + self.value((weights @ hidden).flatten(-2))
