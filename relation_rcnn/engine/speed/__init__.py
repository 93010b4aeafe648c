"""Faster forms of a built model, with the same results: `accelerate` first, and then `fuse`."""

from .fusion import fuse
from .layers import accelerate
from .precision import autocast, choose_precision

__all__ = ["accelerate", "autocast", "choose_precision", "fuse"]
