"""The paper's duplicate removal network (its section 4.3), and the parts that ours shares.

Shapes: G groups of M candidates, best first; T IoU thresholds.
"""

import torch
from torch import Tensor, nn

from ...errors import InputError
from ..geometry import sinusoid
from ..predictions import Detections, Predictions
from ..relation import RelationModule
from .overlap_cues import find_overlaps

RANK_DIM = 1024
PRIOR_SCALE = 10.0  # logits lost for each unit of Matrix NMS's exponent


class DuplicateRemoval(nn.Module):
    """Gives each candidate the logit of s1: that it is the one correct detection of its object.

    Args:
        feature_dim: the width of the box head's feature.
        dim, num_relations, key_dim: d_f, N_r and d_k.
        geometry: "relative", or the paper's ablations "unary" and "none".
        rank: embed each candidate's "rank" in its class, its "score" instead, or "none".
        appearance: whether the box head's feature is an input.
        safe_start: add Matrix NMS's decay to the logit, and start from that alone.
        num_thresholds: T.
    """

    def __init__(
        self,
        feature_dim: int,
        *,
        dim: int = 128,
        num_relations: int = 16,
        key_dim: int = 64,
        geometry: str = "relative",
        rank: str = "rank",
        appearance: bool = True,
        safe_start: bool = False,
        num_thresholds: int = 5,
    ) -> None:
        super().__init__()
        self.rank = None if rank == "none" else RankEmbedding(rank, dim)
        self.appearance = nn.Linear(feature_dim, dim) if appearance else None
        self.relation = RelationModule(dim, num_relations, key_dim, geometry=geometry)
        self.classifier = nn.Linear(dim, num_thresholds)
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.normal_(layer.weight, std=0.01)
                nn.init.zeros_(layer.bias)
        self.decay_scale = init_classifier(self.classifier, safe_start)

    def forward(self, candidates: Detections, predictions: Predictions) -> Tensor:
        """The logits (G, M, T). Of the box head's outputs, only the feature gets a gradient."""
        boxes, scores, classes, rows = candidates
        x = scores.new_zeros(*scores.shape, self.classifier.in_features)
        if self.rank is not None:
            x = x + self.rank.embed(candidates)
        if self.appearance is not None:
            x = x + self.appearance(predictions.features[rows])
        other_class, padding = classes[..., None] != classes[:, None], scores[:, None] == 0
        x = self.relation(x, boxes, attention_mask=other_class | padding)
        logits = self.classifier(x.relu())
        if self.decay_scale is None:
            return logits
        return logits - PRIOR_SCALE * self.decay_scale * find_overlaps(candidates).decay[..., None]

    def local_parameters(self) -> list[nn.Parameter]:
        """None: this network has no portable part to tell them from."""
        return []


class RankEmbedding(nn.Linear):
    """Maps the sines and cosines of a candidate's "rank" in its class, or "score", to `dim`."""

    def __init__(self, kind: str, dim: int) -> None:
        if kind not in ("rank", "score"):
            raise InputError(f"LEARNED_NMS.RANK is {kind!r}; use rank, score or none.")
        super().__init__(RANK_DIM, dim)
        self.kind = kind

    def embed(self, candidates: Detections) -> Tensor:
        """(G, M, dim)."""
        scores, classes = candidates.scores.detach(), candidates.classes
        if self.kind == "score":
            return self(sinusoid(100 * scores, RANK_DIM))
        rank = (classes[..., None] == classes[:, None]).long().tril(-1).sum(dim=2)
        return self(sinusoid(rank.to(scores.dtype), RANK_DIM))


def init_classifier(classifier: nn.Linear, safe_start: bool) -> nn.Parameter | None:
    """Set the last layer's start. With `safe_start`, return the learned weight of the prior."""
    if not safe_start:
        nn.init.constant_(classifier.bias, -3.0)
        return None
    nn.init.constant_(classifier.bias, 2.0)
    nn.init.zeros_(classifier.weight)
    return nn.Parameter(torch.ones(()))
