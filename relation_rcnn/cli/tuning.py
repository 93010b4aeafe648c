"""Settings for a process that the command owns. A library may not change these."""

import atexit
import ctypes
import gc
import io
import logging
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NoReturn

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


@contextmanager
def lasting_objects() -> Iterator[None]:
    """What the block makes joins the collector's oldest generation, without being visited."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.unfreeze()
        if enabled:
            gc.enable()


def run_and_exit_quickly(command: Callable[[], int]) -> NoReturn:
    """Run a command that leaves no file open, and exit without taking every module apart.

    That takes as long as detecting in two photos. Threads are still joined, and exit handlers run.
    """
    status = None

    def leave() -> None:
        if status == 0:
            logging.shutdown()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    atexit.register(leave)  # before the libraries' handlers, so that it runs after them
    status = command()
    sys.exit(status)
