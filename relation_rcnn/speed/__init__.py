"""Faster forms of a built model, equal to it but for rounding: `accelerate`, then `fuse`."""

from .fast_layers import accelerate
from .fusion import fuse
from .mixed_precision import autocast, choose_precision

__all__ = ["accelerate", "autocast", "choose_precision", "fuse"]
