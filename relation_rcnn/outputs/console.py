"""What the commands print: the project's messages, progress bars, and a log file."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detectron2.utils import comm
from tqdm import tqdm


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
    handler = logging.FileHandler(folder / name, encoding="utf-8")
    handler.setFormatter(logging.Formatter("[%(asctime)s %(name)s] %(message)s", "%m/%d %H:%M:%S"))
    with _handling(handler, "relation_rcnn", "detectron2"):
        yield
