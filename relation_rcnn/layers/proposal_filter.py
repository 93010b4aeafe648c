"""Dropping the proposals that are sure background before the box head. It is not in the paper."""

import torch
from torch import Tensor, nn

from .candidates import in_blocks

BLOCK = 32  # layers are prepared for each number of proposals, so few numbers are used


class ProposalFilter(nn.Module):
    """Keeps the proposals whose objectness is above a threshold, so that an empty image is cheap.

    Each RPN scores in its own way, so the threshold is fitted, after the refiner.

    Attributes:
        threshold: on the objectness, as a probability. It is 0 until it is fitted.
    """

    threshold: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("threshold", torch.zeros(()))

    def count(self, logits: Tensor) -> Tensor:
        """How many of the best to keep, given all (N,). The next best fill a multiple of BLOCK."""
        return in_blocks(logits.float().sigmoid() > self.threshold, BLOCK)

    def forward(self, logits: Tensor) -> Tensor:
        """The indices of those to keep, from the proposals' objectness logits (N,)."""
        return logits.argsort(descending=True)[: self.count(logits)]
