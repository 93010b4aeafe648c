"""Choosing the precision that a model runs in."""

import torch
from detectron2.config import CfgNode

from ..errors import InputError
from ..kernels.onednn import has_native_bfloat16

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def choose_precision(cfg: CfgNode) -> torch.dtype:
    """MODEL.PRECISION, where "auto" is the half precision that the hardware has, if any."""
    name = cfg.MODEL.PRECISION
    if name in PRECISIONS:
        return PRECISIONS[name]
    if name != "auto":
        raise InputError(f"MODEL.PRECISION is {name!r}; use auto, {', '.join(PRECISIONS)}.")
    device = torch.device(cfg.MODEL.DEVICE)
    if device.type == "cuda":
        return (
            torch.float16 if torch.cuda.get_device_capability(device) >= (7, 0) else torch.float32
        )
    if device.type == "cpu" and has_native_bfloat16():
        return torch.bfloat16
    return torch.float32


def autocast(device: torch.device, precision: torch.dtype) -> torch.autocast:
    if precision == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype=precision)
