"""What the commands' functions share, so that they can run in a caller's process."""

import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

from ..errors import DETECTRON2_WARNINGS, InputError
from .console import messages

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

PATHS = ("data", "output", "weights", "config_file")
WRONG_PATH = (
    FileExistsError,
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
)
# The random generators, Detectron2's event storage and the loggers belong to the whole process.
_one_at_a_time = threading.RLock()


def command(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make `function` print its messages, and leave logging, warnings and signals as they were.

    In the keywords that are PATHS, ~ is the home folder, as in a shell. A path that cannot be used
    raises `InputError`. Calls from several threads take turns.
    """

    @wraps(function)
    def call(*args: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        for name in PATHS:
            if isinstance(path := keywords.get(name), str | os.PathLike):
                keywords[name] = os.path.expanduser(path)
        with _one_at_a_time, messages(), warnings.catch_warnings(), _child_signal_restored():
            warnings.filterwarnings("ignore", message=DETECTRON2_WARNINGS)
            try:
                return function(*args, **keywords)
            except WRONG_PATH as error:
                if not error.filename:
                    raise
                raise InputError(f"{error.filename}: {error.strerror}") from error

    return call


@contextmanager
def _child_signal_restored() -> Iterator[None]:
    """PyTorch's data loader sets a handler for SIGCHLD, and never removes it."""
    can_set = hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread()
    before = signal.getsignal(signal.SIGCHLD) if can_set else None
    try:
        yield
    finally:
        if before is not None:
            signal.signal(signal.SIGCHLD, before)
