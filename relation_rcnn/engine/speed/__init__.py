"""Faster forms of a built model, equal to it but for rounding: `accelerate`, then `fuse`."""

from .fusion import fuse
from .precision import autocast, choose_precision
from .stock import accelerate

__all__ = ["accelerate", "autocast", "choose_precision", "fuse"]
