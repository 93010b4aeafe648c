"""What the commands print: the project's messages, progress bars, and a log file."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .writing import naming

LISTED = 10  # names in one message
LOGGERS = ("relation_rcnn", "detectron2")


def some_of(names: Sequence[object]) -> str:
    """The first few names, and how many more there are."""
    listed = ", ".join(map(str, names[:LISTED]))
    return f"{listed} and {len(names) - LISTED:,} more" if len(names) > LISTED else listed


def progress(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A progress bar on the main process. Into a file or a pipe, it is a line twice a minute."""
    if _in_notebook():  # a cell can redraw only the last line of one stream
        options |= {"file": sys.stdout, "position": 0, "mininterval": 0.5}
    elif not sys.stderr.isatty():
        options |= {"mininterval": 30, "position": 0, "bar_format": "{l_bar}{bar}{r_bar}\n"}
        if not options.get("leave", True):
            options["delay"] = 30
    return tqdm(items, maxinterval=30, disable=_rank() > 0, **options)


def _rank() -> int:
    """This process's rank. One that has not imported Detectron2's `comm` runs alone."""
    comm = sys.modules.get("detectron2.utils.comm")
    return comm.get_rank() if comm else 0


def _in_notebook() -> bool:
    return type(sys.stdout).__module__.startswith("ipykernel")


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not _rank():
            write = tqdm.write if sys.stderr.isatty() or _in_notebook() else print
            write(self.format(record))
            sys.stdout.flush()


class _ToRoot(logging.Handler):
    """Stands in for propagation, which would ignore the level that the caller chose."""

    def emit(self, record: logging.LogRecord) -> None:
        if logging.root.handlers:
            logging.root.callHandlers(record)


class _LogFile(logging.FileHandler):
    """Raises one error on a full disk, where the stock handler prints a traceback for each line."""

    def handleError(self, record: logging.LogRecord) -> None:
        if isinstance(error := sys.exc_info()[1], OSError):
            with naming(self.baseFilename):
                raise error
        super().handleError(record)

    def close(self) -> None:
        with naming(self.baseFilename):
            super().close()


@contextmanager
def _handling(handler: logging.Handler, name: str) -> Iterator[None]:
    """Give a top-level logger's messages to `handler`, and leave the logger as it was."""
    logger = logging.getLogger(name)
    level, propagate, effective = logger.level, logger.propagate, logger.getEffectiveLevel()
    handlers = [handler, _ToRoot(effective)] if propagate else [handler]
    logger.setLevel(min(effective or logging.DEBUG, logging.INFO))
    logger.propagate = False
    for each in handlers:
        logger.addHandler(each)
    try:
        yield
    finally:
        for each in handlers:
            logger.removeHandler(each)
        logger.setLevel(level)
        logger.propagate = propagate


@contextmanager
def messages(*, verbose: bool = False) -> Iterator[None]:
    """Print the project's messages; with `verbose`, Detectron2's too.

    A logger that already has somewhere to show them is left alone. A level set on it is respected.
    """
    with ExitStack() as stack:
        for name in LOGGERS if verbose else LOGGERS[:1]:
            logger = logging.getLogger(name)
            if not (logger.isEnabledFor(logging.INFO) and logger.hasHandlers()):
                stack.enter_context(_handling(_AboveProgressBars(logger.level), name))
        yield


@contextmanager
def log_file(folder: Path) -> Iterator[None]:
    """Append the project's and Detectron2's messages to the folder's log.txt."""
    folder.mkdir(parents=True, exist_ok=True)
    name = f"log.txt.rank{_rank()}" if _rank() else "log.txt"
    handler = _LogFile(folder / name, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("[%(asctime)s %(name)s] %(message)s", "%m/%d %H:%M:%S"))
    handler.setLevel(logging.INFO)
    with closing(handler), ExitStack() as stack:
        for logger in LOGGERS:
            stack.enter_context(_handling(handler, logger))
        yield
