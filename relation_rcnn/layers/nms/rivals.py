"""One object's rival classes: boxes of different classes in nearly the same place.

A rider and a horse overlap too, but by an IoU under RIVAL_IOU.
Shapes: M candidates of one image.
"""

import torch
from torch import Tensor, nn

from ..boxes import pairwise_iou
from ..predictions import Detections, Predictions

RIVAL_IOU, SAME_IOU = 0.6, 0.7  # two boxes count as one object's by a ramp between these
LOWEST_RIVAL = 0.05  # weaker candidates are not counted against others
MOST_SHARED = 0.02  # with more objects than this under two labels, classes are not rivals


class Rivals(nn.Module):
    """What a learned NMS learns on a finished detector only. Until then it changes nothing.

    It gives the network each candidate's rivals and the refiner's IoU as further cues, and keeps
    the confidences of one object's classes from summing above 1.

    Args:
        dim: the width of the network that takes the cues.
    """

    fitted: Tensor
    exclusive: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.cues = nn.Linear(3, dim, bias=False).requires_grad_(False)
        nn.init.zeros_(self.cues.weight)
        self.register_buffer("fitted", torch.zeros(()))
        self.register_buffer("exclusive", torch.zeros(()))

    def begin_fitting(self, labels: list[tuple[Tensor, Tensor]]) -> None:
        """Switch on, and see from each image's boxes and classes whether classes are exclusive."""
        shared = 0
        for boxes, classes in labels:
            same = (pairwise_iou(boxes, boxes) > SAME_IOU) & (classes[:, None] != classes)
            shared += int(same.any(dim=1).sum())
        self.fitted.fill_(1)
        self.exclusive.fill_(shared <= MOST_SHARED * sum(len(boxes) for boxes, _ in labels))

    def reset(self) -> None:
        """Forget what was fitted."""
        for value in self.state_dict().values():
            value.zero_()

    def forward(self, candidates: Detections, predictions: Predictions) -> Tensor | float:
        """For candidates in G groups, what to add to the network's input: (G, M, dim), or 0."""
        if not self.fitted:
            return 0.0
        with torch.no_grad():
            flat = candidates.ungrouped()
            strongest = _rival_scores(flat)[0].amax(dim=1)
            iou = torch.zeros_like(flat.scores)
            if predictions.iou is not None:
                iou = 2 * predictions.iou[flat.rows].clamp(0.05, 0.99).logit()
            cues = torch.stack([strongest, 2 * (strongest - flat.scores).relu(), iou], dim=1)
        return self.cues(cues).reshape(*candidates.scores.shape, -1)

    def capped(self, found: Detections) -> Tensor:
        """The confidences (M,), each at most what the likelier rivals leave of 1."""
        if not self.exclusive or not (torch.jit.is_tracing() or len(found.scores)):
            return found.scores
        scores, index = _rival_scores(found)
        position = torch.arange(found.scores.shape[0], device=index.device)[:, None]
        own, others = found.scores[:, None], found.scores[index]
        likelier = (others > own) | ((others == own) & (index < position))
        left = 1 - (scores * likelier).sum(dim=1)
        return found.scores.minimum(left.maximum(LOWEST_RIVAL * found.scores))


def _rival_scores(found: Detections) -> tuple[Tensor, Tensor]:
    """(M, J): the scores of J strong candidates where they are rivals, else 0. And those (J,)."""
    strong = found.scores > LOWEST_RIVAL
    strong = torch.cat([torch.ones_like(strong[:1]), strong[1:]])  # so that J is never 0
    index = strong.nonzero()[:, 0]
    overlap = pairwise_iou(found.boxes, found.boxes[index])
    same_object = ((overlap - RIVAL_IOU) / (SAME_IOU - RIVAL_IOU)).clamp(0, 1)
    other_class = found.classes[:, None] != found.classes[index]
    return same_object * other_class * found.scores[index], index
