"""The folder that `eval` writes to, in which it replaces only what an earlier `eval` wrote."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from detectron2.utils import comm

from ..errors import InputError
from ..outputs.run_folder import claimed, holds_run
from ..outputs.writing import atomic_write

logger = logging.getLogger(__name__)

WRITTEN = ".written_by_eval"  # the SHA-256 digest of each file, one a line


def eval_folder(output: Path) -> Path:
    """`output`, or its folder eval if a run or an upgrade has its own results there."""
    return output / "eval" if holds_run(output) else output


@contextmanager
def replacing_reports(folder: Path, names: Sequence[str]) -> Iterator[None]:
    """A context in which to make the files `names`. It refuses to replace anyone else's."""
    paths, listing = [folder / name for name in names], folder / WRITTEN
    with claimed(folder):
        own = set(listing.read_bytes().split()) if listing.is_file() else set()
        earlier = {path: _digest(path) for path in paths if path.exists()}
        if foreign := [path for path, digest in earlier.items() if digest not in own]:
            raise InputError(
                f"{foreign[0]} would be replaced, and eval has no record of writing it. "
                "Move it away, or choose another --output."
            )
        if earlier:
            logger.info("This replaces the reports of an earlier eval in %s.", folder)
        comm.synchronize()  # every process has looked at the folder before one writes to it
        try:
            yield
        finally:
            written = [_digest(path) for path in paths if path.exists()]
            if written and comm.is_main_process():
                with atomic_write(listing) as file:
                    file.write(b"\n".join(sorted(own.union(written))))


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()
