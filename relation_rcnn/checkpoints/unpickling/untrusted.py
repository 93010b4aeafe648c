"""Opening `.pth` and `.pkl` files without running code from them."""

import argparse
import codecs
import io
import pickle
from collections import OrderedDict
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .omegaconf_values import STAND_INS, as_plain

_NUMPY_CORE = "numpy._core" if int(np.__version__.split(".")[0]) >= 2 else "numpy.core"
_multiarray = import_module(f"{_NUMPY_CORE}.multiarray")
_NUMBER_TYPES = [type(np.dtype(code)) for code in "?bhilqBHILQefd"]


def _load_tensors(file: Any) -> Any:
    # Stock trainers leave NumPy scalars in their checkpoints, and torchvision's its flags.
    allowed: list[Any] = [argparse.Namespace, np.dtype, np.ndarray, *_NUMBER_TYPES, *STAND_INS]
    for function in (_multiarray.scalar, _multiarray._reconstruct):
        for core in ("numpy.core", "numpy._core"):
            allowed.append((function, f"{core}.multiarray.{function.__name__}"))
    with torch.serialization.safe_globals(allowed):
        return as_plain(torch.load(file, map_location="cpu", weights_only=True))


def _number_dtype(*args: Any) -> np.dtype:
    dtype = np.dtype(*args)
    if type(dtype) not in _NUMBER_TYPES:
        raise pickle.UnpicklingError(f"an array of {dtype}")
    return dtype


class _ArrayUnpickler(pickle.Unpickler):
    ALLOWED: dict[str, Any] = {
        "collections.OrderedDict": OrderedDict,
        "_codecs.encode": lambda text, _: codecs.latin_1_encode(text)[0],
        "numpy.dtype": _number_dtype,
        "numpy.ndarray": None,  # only ever named as the first argument of _reconstruct
        "numpy.core.multiarray._reconstruct": lambda *_: np.empty(0),
        "numpy.core.multiarray.scalar": _multiarray.scalar,
        "numpy.core.numeric._frombuffer": import_module(f"{_NUMPY_CORE}.numeric")._frombuffer,
        "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
        "torch.storage._load_from_bytes": lambda data: _load_tensors(io.BytesIO(data)),
    }

    def find_class(self, module: str, name: str) -> Any:
        key = f"{module.replace('numpy._core', 'numpy.core')}.{name}"
        if key not in self.ALLOWED:
            raise pickle.UnpicklingError(f"GLOBAL {key}")
        return self.ALLOWED[key]


def load_untrusted(path: Path) -> Any:
    """The file's content, if it is only arrays, numbers, text and plain containers."""
    if path.suffix.lower() != ".pkl":
        return _load_tensors(path)
    with path.open("rb") as file:
        return _ArrayUnpickler(file, encoding="latin1").load()
