"""How many proposals an image needs, by the scores of its detections."""

from typing import Any

PROPOSALS_PER_OBJECT = 16  # with fewer, some objects get none
LOWEST_CHANCE = 0.1  # lower scores are only an order


def proposals_needed(scores: Any) -> float:
    """For the objects that a tensor or an array of scores stands for: the sum of their chances."""
    return PROPOSALS_PER_OBJECT * float(scores[scores >= LOWEST_CHANCE].sum())
