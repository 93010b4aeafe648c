"""Settings for a process that the command owns. A library may not change these."""

import atexit
import ctypes
import gc
import io
import os
import platform
import sys
from functools import cache

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


@cache
def tune_process() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack a name's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    # Importing PyTorch makes a million lasting objects, which the collector need not keep visiting.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    # glibc would hand back each step's memory, and fault it in again page by page.
    if platform.libc_ver()[0] == "glibc" and not tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_TRIM_THRESHOLD, 2**30)
