"""Choosing the precision that a model runs in."""

import re

import torch
from detectron2.config import CfgNode

from ..errors import InputError
from ..kernels.onednn import has_native_bfloat16

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# These cards of capability 7.5 have no tensor cores, and are known to give NaN in float16.
NO_TENSOR_CORES = re.compile(r"\b(GTX 16\d\d|MX[45]50|T\d{3,4})(?!\d)")


def choose_precision(cfg: CfgNode) -> torch.dtype:
    """MODEL.PRECISION, where "auto" is the half precision that the hardware has, if any."""
    name = cfg.MODEL.PRECISION
    if name in PRECISIONS:
        return PRECISIONS[name]
    if name != "auto":
        raise InputError(f"MODEL.PRECISION is {name!r}; use auto, {', '.join(PRECISIONS)}.")
    device = torch.device(cfg.MODEL.DEVICE)
    if device.type == "cuda":
        return _for_gpu(device)
    if device.type == "cpu" and has_native_bfloat16():
        return torch.bfloat16
    return torch.float32


def _for_gpu(device: torch.device) -> torch.dtype:
    capability = torch.cuda.get_device_capability(device)
    if capability >= (8, 0):
        return torch.bfloat16
    if capability < (7, 0) or NO_TENSOR_CORES.search(torch.cuda.get_device_name(device)):
        return torch.float32
    return torch.float16


def autocast(device: torch.device, precision: torch.dtype) -> torch.autocast:
    if precision == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype=precision)
