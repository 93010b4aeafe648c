"""How many threads ONNX Runtime gets. By itself it ignores OMP_NUM_THREADS and the CPU affinity."""

import os
import sys
from pathlib import Path

import cv2


def thread_count() -> int:
    """PyTorch's number if that is loaded, or else the one that it would choose.

    0 leaves it to ONNX Runtime, which takes every physical core.
    """
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    wanted = int(asked) if asked.isdecimal() else 0
    if not hasattr(os, "sched_getaffinity"):
        return wanted
    cores = {_core_of(cpu) for cpu in os.sched_getaffinity(0)}
    return min(wanted or len(cores), cv2.getNumberOfCPUs())  # OpenCV knows a container's quota


def _core_of(cpu: int) -> str:
    """A name that the hardware threads of one core share."""
    try:
        return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
    except OSError:
        return str(cpu)
