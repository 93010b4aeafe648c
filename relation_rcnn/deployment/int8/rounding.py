"""Rounding a convolution's weights so that their errors cancel, as in SQuant (Guo et al., 2022).

Neighbouring pixels are alike, so the error of an output is mostly the sum of its kernel's errors.
"""

import numpy as np

# Without VNNI, x86 adds pairs of products in 16 bits, where weights past this many steps saturate.
STEPS = 64


def rounded_weights(weight: np.ndarray) -> np.ndarray:
    """Weights (outputs, inputs, height, width) as whole steps of each output channel's scale.

    Each goes to one of its two nearest steps, and each kernel keeps its sum to half a step. In a
    1x1 convolution, each output channel does. The largest weight stays, and so does the scale.
    """
    step = abs(weight).max(axis=(1, 2, 3), keepdims=True).astype(np.float64) / STEPS
    steps = np.divide(weight, step, out=np.zeros(weight.shape), where=step > 0)
    area = weight[0, 0].size
    exact = steps.reshape(-1, area if area > 1 else weight.shape[1])
    nearest = exact.round()
    errors = exact - nearest
    missing = errors.sum(axis=1, keepdims=True).round()
    direction = np.sign(missing)
    # Those that were closest to rounding the other way make up the sum.
    rank = (-errors * direction).argsort(axis=1).argsort(axis=1)
    chosen = nearest + direction * (rank < abs(missing))
    return (chosen.reshape(weight.shape) * step).astype(weight.dtype)
