"""The names of the files that `predict` writes. It replaces only its own, and keeps those."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .earlier import Earlier
from .writing import naming, numbered, partial_file

LIST = ".drawn"  # an entry ends at a zero byte, and its file name at that or at //
DATASET = "dataset"  # the folder for saved labels, which people go on to edit


def written_before(folder: Path) -> set[Path]:
    """The files and datasets that `predict` wrote in this folder."""
    listing = folder / LIST
    entries = os.fsdecode(listing.read_bytes()).split("\0") if listing.is_file() else []
    return {(folder / entry.partition("//")[0]).resolve() for entry in entries if entry}


class Destinations:
    """Hands out file names in one folder.

    A result gets NAME-2, NAME-3 and so on only if its name is that of an input, of another result
    of this run, or of a file that `predict` did not write.

    Args:
        inputs: every file that the run reads.
        saves_labels: whether the run writes DATASET. No result goes inside a saved dataset.

    Attributes:
        earlier: keeps the results that are replaced.
        renamed: how many results got a number.
        last: the file that was written last.
    """

    def __init__(self, folder: Path, inputs: Sequence[Path], saves_labels: bool = False) -> None:
        self.folder = self.last = folder
        self.earlier = Earlier(folder)
        self.renamed = 0
        self._own = written_before(folder)
        self._taken = set(map(_key, inputs))
        self._has_dataset = saves_labels or (folder / DATASET).resolve() in self._own

    @contextmanager
    def writing(self, name: Path) -> Iterator[Path]:
        """Yield a path to write a result to. If the block ends well, it is kept."""
        if self._has_dataset and name.parts[0].casefold() == DATASET:
            name = Path(f"{name.parts[0]}-pictures", *name.parts[1:])
        wanted = self.folder / name
        with partial_file(wanted) as partial:
            yield partial
            if not partial.exists():
                return
            path = next(filter(self._is_free, numbered(wanted)))
            self._taken.add(_key(path))
            self.note(path)
            if aside := self.earlier.replace(path, partial):
                self.note(aside)
            self.renamed += path != wanted
            self.last = path

    def _is_free(self, path: Path) -> bool:
        own = path.resolve() in self._own
        return _key(path) not in self._taken and (own or not os.path.lexists(path))

    def note(self, path: Path) -> None:
        """List a result, so that no later run takes it for an input."""
        if path.resolve() not in self._own:
            with naming(self.folder / LIST), (self.folder / LIST).open("ab") as listing:
                listing.write(os.fsencode(path.relative_to(self.folder)) + b"\0")


def _key(path: Path) -> str:
    return str(path.resolve()).casefold()  # many file systems ignore case
