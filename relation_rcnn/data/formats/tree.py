"""Finds files as labels name them: with Windows paths, in another case, or on another machine."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from ...errors import InputError
from ..images import IMAGE_SUFFIXES
from ..limits import MAX_FILES


def fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()


def parts(path: str) -> list[str]:
    return [part for part in path.strip().replace("\\", "/").split("/") if part not in ("", ".")]


def stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


@dataclass
class Listing:
    """One folder's entries as full paths, sorted, without hidden ones."""

    files: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    by_name: dict[str, str] = field(default_factory=dict)  # exact names, and folded ones

    @cached_property
    def images(self) -> list[str]:
        return [path for path in self.files if suffix(path) in IMAGE_SUFFIXES]

    @cached_property
    def images_by_stem(self) -> dict[str, list[str]]:
        result: dict[str, list[str]] = {}
        for path in self.images:
            result.setdefault(fold(stem(path)), []).append(path)
        return result


class Tree:
    """The files of a dataset. Each folder is listed once, so a look-up costs no system call."""

    def __init__(self, root: str) -> None:
        self.root = root
        self._listings: dict[str, Listing] = {}

    def listing(self, folder: str) -> Listing:
        if folder not in self._listings:
            self._listings[folder] = _list(folder)
        return self._listings[folder]

    def walk(self, top: str) -> Iterator[str]:
        """`top` and every folder under it, shallowest first. Links are followed, but not loops."""
        queue, count = [(top, frozenset[str]())], 0
        for folder, ancestors in queue:
            real = os.path.realpath(folder)
            if real in ancestors:
                continue
            listing = self.listing(folder)
            count += len(listing.files) + 1
            if count > MAX_FILES:
                raise InputError(f"{top} holds more files than the limit of {MAX_FILES:,}")
            yield folder
            queue.extend((child, ancestors | {real}) for child in listing.folders)

    @cached_property
    def folders(self) -> list[str]:
        return list(self.walk(self.root))

    def with_suffix(self, *suffixes: str) -> list[str]:
        files = (path for folder in self.folders for path in self.listing(folder).files)
        return [path for path in files if suffix(path) in suffixes]

    def relative(self, path: str) -> list[str]:
        """The parts of `path` below the root."""
        return parts(os.path.relpath(path, self.root))

    def find(self, folder: str, names: Iterable[str]) -> str | None:
        """The entry at `names` below `folder`. An exact name wins over one in another case."""
        for name in names:
            if name == "..":
                folder = os.path.dirname(folder)
                continue
            entries = self.listing(folder).by_name
            found = entries.get(name) or entries.get(fold(name))
            if found is None:
                return None
            folder = found
        return folder

    def locate(self, folder: str, written: str, keep: int = 1) -> str | None:
        """The entry that a label file means by `written`, which may be another machine's path.

        Leading parts are dropped, down to the last `keep`, until the rest is found in `folder`.
        """
        if os.path.isabs(written) and os.path.exists(written):
            return os.path.normpath(written)
        names = parts(written)
        tails = (names[start:] for start in range(len(names) - keep + 1))
        return next(filter(None, (self.find(folder, tail) for tail in tails)), None)

    def counterparts(self, folder: str, old: Iterable[str], new: Iterable[str]) -> list[str]:
        """The folders that mirror `folder`, as labels/train mirrors images/train.

        The last part of its path that is named in `old` is replaced by each name in `new`.
        """
        above = folder
        below: list[str] = []
        while fold(os.path.basename(above)) not in old:
            if above == os.path.dirname(above):
                return []
            above, name = os.path.split(above)
            below.insert(0, name)
        mirrors = (self.find(os.path.dirname(above), [*parts(name), *below]) for name in new)
        return [mirror for mirror in mirrors if mirror]


def _list(folder: str) -> Listing:
    listing = Listing()
    try:
        with os.scandir(folder) as scan:
            entries = sorted((entry.name, entry.path, entry.is_dir()) for entry in scan)
    except (FileNotFoundError, NotADirectoryError):
        return listing
    except OSError as error:
        raise InputError(f"cannot list {folder}: {error.strerror}") from None
    for name, path, is_folder in entries:
        listing.by_name[name] = path
        listing.by_name.setdefault(fold(name), path)
        if not name.startswith(".") and name not in ("__MACOSX", "lost+found"):
            (listing.folders if is_folder else listing.files).append(path)
    return listing
