"""The names of the files that `predict` writes. It writes over nothing."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from .writing import naming, numbered, partial_file, replace_keeping

LIST = ".drawn"  # each entry is NAME//OWNER, where the owner is a digest of the file's inputs
EARLIER = "earlier"


def written_before(folder: Path) -> dict[Path, str]:
    """The files that `predict` wrote in this folder, each with its owner."""
    listing = folder / LIST
    entries = os.fsdecode(listing.read_bytes()).split("\0") if listing.is_file() else []
    pairs = (entry.partition("//") for entry in entries if entry)
    return {(folder / name).resolve(): owner for name, _, owner in pairs}


class Destinations:
    """Hands out file names in one folder.

    A name stays with the inputs that first got it, and other inputs get NAME-2, NAME-3 and so on.
    If the same inputs give a new result, the old one moves to this run's folder under `earlier`.

    Args:
        inputs: every file that the run reads.

    Attributes:
        renamed, moved: how many results got a number, and how many old ones moved.
        last: the file that was written last.
    """

    def __init__(self, folder: Path, inputs: Sequence[Path]) -> None:
        self.folder = self.last = folder
        self.renamed = self.moved = 0
        self._owners = written_before(folder)
        self._taken = set(map(_key, inputs))

    @cached_property
    def earlier(self) -> Path:
        runs = numbered(self.folder / EARLIER / "run")
        return next(path for path in runs if not path.exists())

    @contextmanager
    def writing(self, name: Path, inputs: Sequence[Path]) -> Iterator[Path]:
        """Yield a path to write the result of `inputs` to. If the block ends well, it is kept."""
        paths = sorted(os.fsencode(path.absolute()) for path in inputs)
        owner = hashlib.blake2s(b"\0".join(paths), digest_size=8).hexdigest()
        wanted = self.folder / name
        with partial_file(wanted) as partial:
            yield partial
            if not partial.exists():
                return
            path = next(path for path in numbered(wanted) if self._is_free(path, owner))
            self._taken.add(_key(path))
            if self._owners.get(path.resolve()) != owner:
                self._note(path, owner)
            aside = self.earlier / path.relative_to(self.folder)
            if replace_keeping(partial, path, aside):
                self._note(aside, "")
                self.moved += 1
            self.renamed += path != wanted
            self.last = path

    def _is_free(self, path: Path, owner: str) -> bool:
        own = self._owners.get(path.resolve()) == owner
        return _key(path) not in self._taken and (own or not os.path.lexists(path))

    def _note(self, path: Path, owner: str) -> None:
        with naming(self.folder / LIST), (self.folder / LIST).open("ab") as listing:
            listing.write(os.fsencode(f"{path.relative_to(self.folder)}//{owner}\0"))


def _key(path: Path) -> str:
    return str(path.resolve()).casefold()  # many file systems ignore case
