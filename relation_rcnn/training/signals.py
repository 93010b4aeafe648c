"""Deferring Ctrl-C and SIGTERM until the training loop can save."""

import os
import signal
import threading
from contextlib import suppress
from typing import Any

import torch
from detectron2.utils import comm


class DeferredSignals:
    """A context in which SIGINT and SIGTERM only set `number`. Off the main thread it is idle."""

    def __init__(self) -> None:
        self.number = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "DeferredSignals":
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) is not None:  # one set from C could not be put back
                    self._previous[number] = signal.signal(number, self._note)
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: Any) -> None:
        self.number = number
        if comm.is_main_process() and not torch.utils.data.get_worker_info():
            with suppress(OSError):  # not `print`, which the signal may have interrupted
                os.write(2, b"\nStopping once this step, and any validation after it, is done.\n")
        if hasattr(signal, "SIGCHLD"):  # PyTorch would raise, mid-save, as its workers die
            signal.signal(signal.SIGCHLD, lambda *_: None)
