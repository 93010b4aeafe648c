"""The gradient of `clamp(min=...)` in one pass, by the kernel of ReLU's own backward pass."""

import torch
from torch import Tensor

_KERNEL = getattr(getattr(torch.ops.aten, "threshold_backward", None), "grad_input", None)


def clamp_gradient(gradient: Tensor, values: Tensor, minimum: float) -> Tensor:
    """`gradient` where `values` are above `minimum` and 0 elsewhere, laid out as `values`."""
    result = torch.empty_like(values)
    if _KERNEL is None:
        return result.copy_(gradient * (values > minimum))
    return _KERNEL(gradient, values, minimum, grad_input=result)
