"""Stopping all of a run's processes, on every machine, with the error of the first that fails.

The others may be waiting for it in a collective operation, which NCCL does not end. So the error
goes through the store at which the processes met, and a thread in each of them watches for it.
"""

import json
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import torch.distributed as dist

from ..errors import InputError, Interrupted

KEY = "relation_rcnn/failure"
POLL_SECONDS = 0.25
GRACE_SECONDS = 5.0  # for a process that is not stuck to clean up and end by itself
KINDS = {
    kind.__name__: kind
    for kind in (InputError, Interrupted, KeyboardInterrupt, OSError, RuntimeError)
}


class FirstFailure:
    """A context that all processes enter. If any raises in it, each raises the first error.

    Args:
        store: shared by the processes.
        rank: this process's.
        abandon: is given that error, on another thread, if this process does not leave the
            context. It must end the process.
    """

    def __init__(
        self, store: dist.Store, rank: int, abandon: Callable[[BaseException], NoReturn]
    ) -> None:
        self._store, self._rank, self._abandon = store, rank, abandon
        self._left = threading.Event()
        self._first: bytes | str | None = None

    def __enter__(self) -> None:
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._left.set()
        self._watcher.join()
        if not isinstance(error, Exception | KeyboardInterrupt):
            return
        own = _encode(error, self._rank)
        with suppress(RuntimeError):  # the store ends with the process that serves it
            self._first = self._first or self._store.compare_set(KEY, "", own)  # type: ignore[arg-type]
        time.sleep(4 * POLL_SECONDS)  # that may be this one, so the others must read it now
        raise _decode(self._first or own) from None

    def _watch(self) -> None:
        with suppress(RuntimeError):
            while self._first is None and not self._left.wait(POLL_SECONDS):
                if self._store.check([KEY]):
                    self._first = self._store.get(KEY)
        if self._first and not self._left.wait(GRACE_SECONDS):
            self._abandon(_decode(self._first))


def _encode(error: BaseException, rank: int) -> str:
    """What a user can cause stays as it is, and any other error becomes its traceback.

    It is JSON and not a pickle, because the store's port is open to the network.
    """
    if isinstance(error, InputError):
        return json.dumps(["InputError", str(error)])
    if isinstance(error, Interrupted):
        return json.dumps(["Interrupted", *error.args])
    if isinstance(error, KeyboardInterrupt):
        return json.dumps(["KeyboardInterrupt"])
    if isinstance(error, OSError):  # its number chooses the subclass again
        args = [error.errno, error.strerror, error.filename] if error.errno else [str(error)]
        return json.dumps(["OSError", *args], default=str)
    trace = "".join(traceback.format_exception(error)).rstrip()
    return json.dumps(["RuntimeError", f"Process {rank} failed, so all were stopped.\n\n{trace}"])


def _decode(text: bytes | str) -> BaseException:
    kind, *args = json.loads(text)
    return KINDS[kind](*args)
