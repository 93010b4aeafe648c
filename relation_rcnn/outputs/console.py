"""What the commands print: the project's messages, progress bars, and a log file."""

import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detectron2.utils import comm
from tqdm import tqdm

from .writing import naming

LISTED = 10  # names in one message


def some_of(names: Sequence[object]) -> str:
    """The first few names, and how many more there are."""
    listed = ", ".join(map(str, names[:LISTED]))
    return f"{listed} and {len(names) - LISTED:,} more" if len(names) > LISTED else listed


def progress(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A progress bar on the main process. Into a file or a pipe, it is a line twice a minute."""
    if not sys.stderr.isatty():
        options |= {"mininterval": 30, "position": 0, "bar_format": "{l_bar}{bar}{r_bar}\n"}
        if not options.get("leave", True):
            options["delay"] = 30
    return tqdm(items, maxinterval=30, disable=not comm.is_main_process(), **options)


class _AboveProgressBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if comm.is_main_process():
            write = tqdm.write if sys.stderr.isatty() else print
            write(self.format(record))
            sys.stdout.flush()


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
def _handling(handler: logging.Handler, *names: str) -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in names]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
        handler.close()


@contextmanager
def messages(*, verbose: bool = False) -> Iterator[None]:
    """Print the project's messages; with `verbose`, Detectron2's too."""
    names = ("relation_rcnn", "detectron2") if verbose else ("relation_rcnn",)
    with _handling(_AboveProgressBars(), *names):
        yield


@contextmanager
def log_file(folder: Path) -> Iterator[None]:
    """Append the project's and Detectron2's messages to the folder's log.txt."""
    folder.mkdir(parents=True, exist_ok=True)
    name = "log.txt" if comm.is_main_process() else f"log.txt.rank{comm.get_rank()}"
    handler = _LogFile(folder / name, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(logging.Formatter("[%(asctime)s %(name)s] %(message)s", "%m/%d %H:%M:%S"))
    with _handling(handler, "relation_rcnn", "detectron2"):
        yield
