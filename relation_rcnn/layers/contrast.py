"""How each object differs from the others in its image. It is this project's addition to the paper.

A relation module adds a weighted sum of the other objects' features, so it can say what is around
an object. It learns to compare only slowly, for two reasons. No sum is correlated with "unlike the
rest", so the first gradients are noise. And by then, training has shrunk any attribute that
predicts nothing alone to a tiny share of the features.

Shapes: N objects of one image, of which the first K are keys.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .float32 import at_least_float32, full_precision

HEADS, HEAD_DIM = 4, 16
LIMIT = 5.0  # standard deviations


class Contrast(nn.Module):
    """Adds to each object's feature its absolute difference from a weighted mean of the keys.

    The output layer starts at zero, so a new module is the identity.

    Args:
        dim: the width of the features.
        channels: the width of the appearance.
    """

    def __init__(self, dim: int, channels: int) -> None:
        super().__init__()
        self.value = nn.Linear(channels, HEADS * HEAD_DIM, bias=False)
        self.attention = nn.Linear(dim, HEADS, bias=False)
        self.output = nn.Linear(HEADS * HEAD_DIM, dim, bias=False)
        nn.init.zeros_(self.attention.weight)
        nn.init.zeros_(self.output.weight)

    def forward(self, features: Tensor, appearance: Tensor, num_keys: int | None = None) -> Tensor:
        """
        Args:
            features: (N, dim).
            appearance: (N, channels), the mean of each object's pooled map.
            num_keys: K. Default: all.

        Returns:
            The new features, (N, dim).
        """
        with full_precision(features):
            x, appearance = at_least_float32(features), at_least_float32(appearance)
            added = self.output(self.differences(x, appearance, num_keys).abs())
            # At the features' own scale, which grows to tens in training and would swamp it.
            scale = x.detach().square().mean(dim=1, keepdim=True).sqrt()
        return features + (scale * added).to(features.dtype)

    def differences(self, features: Tensor, appearance: Tensor, num_keys: int | None) -> Tensor:
        """(N, 64): each value, less the keys' mean under each head's attention weights."""
        keys = appearance[:num_keys]
        centred = appearance - keys.mean(dim=0).nan_to_num()
        variance = centred[:num_keys].square().mean(dim=0).nan_to_num()
        standardized = (centred * torch.rsqrt(variance + 1e-6)).clamp(-LIMIT, LIMIT)
        values = self.value(standardized).reshape(-1, HEADS, HEAD_DIM)
        logits = self.attention(F.layer_norm(features[:num_keys], [self.attention.in_features]))
        mean = (logits.softmax(dim=0)[..., None] * values[:num_keys]).sum(dim=0)
        return (values - mean).flatten(1)
