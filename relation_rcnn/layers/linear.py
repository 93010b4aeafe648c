import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Linear(nn.Linear):
    """`nn.Linear` that runs large float32 CPU products as 1x1 convolutions.

    PyTorch gives those to oneDNN and plain products to MKL, which is half as fast on AMD chips.
    """

    def forward(self, x: Tensor) -> Tensor:
        if not self._suits_onednn(x):
            return F.linear(x, self.weight, self.bias)
        image = x.reshape(1, -1, 1, self.in_features).permute(0, 3, 1, 2)
        out = F.conv2d(image, self.weight[:, :, None, None], self.bias)
        return out.permute(0, 2, 3, 1).reshape(*x.shape[:-1], self.out_features)

    def _suits_onednn(self, x: Tensor) -> bool:
        return (
            x.is_cpu
            and x.dtype == torch.float32
            and not torch.jit.is_tracing()
            and not torch.is_autocast_enabled("cpu")
            and x.numel() * self.out_features > 2**24
        )
