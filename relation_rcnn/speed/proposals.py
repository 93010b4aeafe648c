"""The stock RPN, with no work on anchors that cannot become proposals."""

import warnings
from typing import Any

import torch
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.proposal_generator.proposal_utils import find_top_rpn_proposals
from detectron2.structures import Boxes, Instances
from torch import Tensor

KEPT_SIZES = 16


class CachedAnchorGenerator(DefaultAnchorGenerator):
    """Keeps the anchors of a few image sizes."""

    def forward(self, features: list[Tensor]) -> list[Boxes]:
        kept = self.__dict__.setdefault("_kept", {})
        key = features[0].device, *(feature.shape[-2:] for feature in features)
        if (anchors := kept.get(key)) is None:
            if len(kept) >= KEPT_SIZES:
                kept.clear()
            with warnings.catch_warnings():  # about how Detectron2 0.6 calls it
                warnings.filterwarnings("ignore", message="torch.meshgrid")
                anchors = kept[key] = super().forward(features)
        return anchors


class FastRPN(RPN):
    """Chooses each level's best anchors first, and decodes only those."""

    @torch.no_grad()
    def predict_proposals(
        self,
        anchors: list[Boxes],
        logits: list[Tensor],
        deltas: list[Tensor],
        image_sizes: list[tuple[int, int]],
    ) -> list[Instances]:
        boxes, scores = self.decode_best(anchors, logits, deltas)
        return find_top_rpn_proposals(
            boxes.split([level.shape[1] for level in scores], dim=1),
            scores,
            image_sizes,
            self.nms_thresh,
            self.pre_nms_topk[self.training],
            self.post_nms_topk[self.training],
            self.min_box_size,
            self.training,
        )

    def decode_best(
        self, anchors: list[Boxes], logits: list[Tensor], deltas: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        """The boxes (B, A, 4) of every level's best anchors, and each level's logits of those."""
        limit = self.pre_nms_topk[self.training]
        scores, best_anchors, best_deltas = [], [], []
        for level_anchors, level_logits, level_deltas in zip(anchors, logits, deltas):
            count: Any = level_logits.shape[1]  # a tensor in a trace
            count = count.clamp(max=limit) if torch.jit.is_tracing() else min(count, limit)
            best, index = level_logits.float().topk(count)
            scores.append(best)
            best_anchors.append(level_anchors.tensor[index])
            best_deltas.append(level_deltas.gather(1, index[..., None].expand(-1, -1, 4)))
        chosen = (torch.cat(parts, dim=1).flatten(0, 1) for parts in (best_deltas, best_anchors))
        return self.box2box_transform.apply_deltas(*chosen).view(len(logits[0]), -1, 4), scores
