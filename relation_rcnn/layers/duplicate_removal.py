"""The duplicate removal network: the paper's, or with this project's additions.

Shapes: G groups of M candidates, best first; T IoU thresholds.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from .geometry import sinusoid
from .neighbour_relation import NeighbourRelation
from .overlap import NUM_LOCAL_CUES, NUM_PAIR_CUES, NUM_PORTABLE_CUES, describe, find_overlaps
from .predictions import Detections, Predictions
from .relation import RelationModule

RANK_DIM = 1024
APPEARANCE_NORM, APPEARANCE_DROPOUT = 2.0, 0.3


class DuplicateRemoval(nn.Module):
    """Gives each candidate the logit of s1: that it is the one correct detection of its object.

    Args:
        feature_dim: the width of the box head's feature.
        dim, num_relations, key_dim: d_f, N_r and d_k.
        geometry: "overlap" relates each candidate to its neighbours by overlap cues. "relative",
            "unary" and "none" are the paper's relation module over the whole class.
        rank: what stands for a candidate's standing: "rank", "score" or "none".
        appearance: whether the box head's feature is an input.
        safe_start: add Matrix NMS's decay to the logit, and start from that alone.
    """

    def __init__(
        self,
        feature_dim: int,
        *,
        dim: int = 48,
        num_relations: int = 4,
        key_dim: int = 24,
        geometry: str = "overlap",
        rank: str = "none",
        appearance: bool = True,
        safe_start: bool = True,
        num_thresholds: int = 5,
    ) -> None:
        super().__init__()
        if rank not in ("rank", "score", "none"):
            raise InputError(f"LEARNED_NMS.RANK is {rank!r}; use rank, score or none.")
        self.dim, self.embeds_score = dim, rank == "score"
        self.rank = nn.Linear(RANK_DIM, dim) if rank != "none" else None
        self.appearance = nn.Linear(feature_dim, dim) if appearance else None
        self.relation: nn.Module
        if geometry == "overlap":
            self.portable_cues = nn.Linear(NUM_PORTABLE_CUES, dim)
            self.local_cues = nn.Linear(NUM_LOCAL_CUES, dim, bias=False)
            self.relation = NeighbourRelation(dim, num_relations, key_dim, NUM_PAIR_CUES)
        else:
            self.relation = RelationModule(dim, num_relations, key_dim, geometry=geometry)
        self.classifier = nn.Linear(dim, num_thresholds)
        self.decay_scale = nn.Parameter(torch.ones(())) if safe_start else None
        self.init_weights()

    def init_weights(self) -> None:
        if isinstance(self.relation, RelationModule):
            for layer in self.modules():
                if isinstance(layer, nn.Linear):
                    nn.init.normal_(layer.weight, std=0.01)
                    nn.init.zeros_(layer.bias)
        for parameter in self.local_parameters():
            nn.init.zeros_(parameter)
        nn.init.constant_(self.classifier.bias, -3.0 if self.decay_scale is None else 2.0)
        if self.decay_scale is not None:
            nn.init.zeros_(self.classifier.weight)

    def local_parameters(self) -> list[nn.Parameter]:
        """Those that tie the default network to one detector. They start at zero."""
        if isinstance(self.relation, RelationModule):
            return []
        layers = self.local_cues, self.appearance, self.rank
        return [parameter for layer in layers if layer for parameter in layer.parameters()]

    def forward(self, candidates: Detections, predictions: Predictions) -> Tensor:
        """The logits (G, M, T). Of the box head's outputs, only the feature gets a gradient."""
        boxes, scores, classes, rows = candidates
        sparse = isinstance(self.relation, NeighbourRelation)
        if sparse or self.decay_scale is not None:
            overlaps = find_overlaps(candidates)
        x = scores.new_zeros(*scores.shape, self.dim)
        if self.rank is not None:
            standing = (
                100 * scores.detach()
                if self.embeds_score
                else _rank_in_class(classes).to(scores.dtype)
            )
            x = x + self.rank(sinusoid(standing, RANK_DIM))
        if self.appearance is not None:
            features = predictions.features[rows]
            if sparse:  # on a small dataset, appearance is learned by heart unless it is weak
                features = APPEARANCE_NORM * F.normalize(features, dim=-1, eps=1e-3)
                features = F.dropout(features, APPEARANCE_DROPOUT, self.training)
            x = x + self.appearance(features)

        if sparse:
            cues = describe(candidates, overlaps, predictions)
            x = (x + self.portable_cues(cues.portable) + self.local_cues(cues.local)).relu()
            x = self.relation(x, overlaps.neighbours, overlaps.is_neighbour, cues.pairs)
        else:
            apart = (classes[..., None] != classes[:, None]) | (scores[:, None] == 0)
            x = self.relation(x, boxes, hidden=apart)
        logits = self.classifier(x.relu())
        if self.decay_scale is not None:
            logits = logits - 10 * self.decay_scale * overlaps.decay[..., None]
        return logits


def _rank_in_class(classes: Tensor) -> Tensor:
    return (classes[..., None] == classes[:, None]).long().tril(-1).sum(dim=2)
