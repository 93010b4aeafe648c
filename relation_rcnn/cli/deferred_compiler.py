"""Spares `predict` the import of PyTorch's compiler, which takes a fifth of a short run.

Nothing is compiled there. torchvision imports the compiler for one function that it seldom calls,
and timm through `torch.compiler.disable`. Any other import of it works as usual.
"""

import builtins
import importlib
import sys
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

UTILITIES = "torch._dynamo.utils"


def defer_compiler() -> None:
    """Call this before torchvision is imported, and only in a process that runs no user's code."""
    usual = builtins.__import__

    def deferring(
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        if (name, fromlist) != (UTILITIES, ("is_compile_supported",)):
            return usual(name, globals, locals, fromlist, level)
        builtins.__import__ = usual
        sys.modules["torch"].compiler.disable = _unchanged
        return SimpleNamespace(is_compile_supported=_is_compile_supported)

    builtins.__import__ = deferring


def _unchanged(fn: Callable[..., Any] | None = None, *_: object, **__: object) -> Any:
    """A decorator, with or without options, that does nothing."""
    return fn or _unchanged


def _is_compile_supported(device_type: str) -> bool:
    return importlib.import_module(UTILITIES).is_compile_supported(device_type)
