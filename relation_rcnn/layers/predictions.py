"""What passes from the box head to a post-processor, and what comes back.

Shapes: N proposals, K classes, D the box head's width, M detections.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Predictions(NamedTuple):
    """The box head's output for one image."""

    boxes: Tensor  # (N, K, 4), or (N, 1, 4) if class-agnostic; clipped to the image
    scores: Tensor  # (N, K), without the background
    features: Tensor  # (N, D)
    proposals: Tensor  # (N, 4), the boxes before regression
    corner: Tensor  # (2,), the image's width and height
    iou: Tensor | None = None  # (N,), each box's IoU with its object, as a refiner predicts it
    objectness: Tensor | None = None  # (N,), the proposals' logits

    def take(self, index: Tensor | slice) -> "Predictions":
        rows = {k: v for k, v in self._asdict().items() if v is not None and k != "corner"}
        return self._replace(**{name: field[index] for name, field in rows.items()})

    def to(self, device: torch.device | str) -> "Predictions":
        return self._replace(
            **{k: v.to(device) for k, v in self._asdict().items() if v is not None}
        )

    def at(self, rows: Tensor, classes: Tensor) -> "Detections":
        boxes = self.boxes[rows, classes if self.boxes.shape[1] > 1 else classes * 0]
        return Detections(boxes, self.scores[rows, classes], classes, rows)


class Detections(NamedTuple):
    """Scored boxes of one image. Candidates have a further, leading dimension of groups."""

    boxes: Tensor  # (M, 4)
    scores: Tensor  # (M,)
    classes: Tensor  # (M,)
    rows: Tensor  # (M,), the proposal that each came from

    def take(self, index: Tensor) -> "Detections":
        return Detections(*(field[index] for field in self))

    def ungrouped(self) -> "Detections":
        return Detections(*(field.flatten(0, 1) for field in self))
