"""Small tensors of numbers that Python holds."""

from collections.abc import Iterable

import torch
from torch import Tensor


def constant(values: Iterable[float | Tensor], like: Tensor) -> Tensor:
    """(len(values),), with the type and device of `like`.

    `like.new_tensor` would copy them from the host, which waits for all of a GPU's queued work.
    A fill takes its value as an argument, and does not wait. A traced size stays a variable.
    """
    return torch.stack(
        [v.to(like) if isinstance(v, Tensor) else like.new_full((), v) for v in values]
    )
