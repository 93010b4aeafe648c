"""Finds files as labels name them: with Windows paths, in another case, or on another machine."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ...errors import InputError
from ..images import IMAGE_SUFFIXES
from ..limits import MAX_FILES
from ..splits import canonical_split, is_split

# Ultralytics, YOLOv5, Detectron2 and Python's venv leave one of these in the folders they fill.
_TOOL_FILES = ("args.yaml", "opt.yaml", "last_checkpoint", "pyvenv.cfg")
# A folder of one of these names is a tool's if it holds an entry that matches.
_TOOL_FOLDERS = {
    "runs": r"(detect|segment|pose|obb|classify|track|predict|exp)\d*|.*-(seg|cls)",
    "output": r"check|predict|eval|upgrade|inference",
    "wandb": r".*run-.*",
}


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
        self.tool_folders: set[str] = set()  # those that a walk left out
        self._listings: dict[str, Listing] = {}

    def listing(self, folder: str) -> Listing:
        if folder not in self._listings:
            self._listings[folder] = _list(folder)
        return self._listings[folder]

    def walk(self, top: str) -> Iterator[str]:
        """`top` and every folder under it, shallowest first. Links are followed, but not loops.

        Folders of a tool's results are left out: their predictions look just like labels.
        """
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
            for child in listing.folders:
                if self._holds_results(child):
                    self.tool_folders.add(child)
                else:
                    queue.append((child, ancestors | {real}))

    def _holds_results(self, folder: str) -> bool:
        names = self.listing(folder).by_name
        pattern = _TOOL_FOLDERS.get(os.path.basename(folder))
        if pattern and any(re.fullmatch(pattern, name) for name in names):
            return True
        if is_split(os.path.basename(folder)) and self.find(folder, ["exp", "labels"]):
            return True  # YOLOv5's runs/val/exp
        return any(name in names for name in _TOOL_FILES)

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
        An image whose own folder is there is looked for nowhere else.
        """
        if os.path.isabs(written) and os.path.exists(written):
            return os.path.normpath(written)
        names = parts(written)
        for start in range(len(names) - keep + 1):
            *inner, name = names[start:]
            place = self.find(folder, inner)
            found = self.find(place, [name]) if place else None
            if found or (place and inner and suffix(name) in IMAGE_SUFFIXES):
                return found
        return None

    def locate_images(self, folders: Sequence[str], written: Sequence[str]) -> list[str | None]:
        """The image that each entry of one list means, in the first of `folders` that has it.

        A path's folders are dropped only as far as its fellows' are. Where cam1/1.png is found as
        written, cam2/0.png is missing, and is not some other 0.png.
        """
        found = [next(filter(None, (self.locate(f, n) for f in folders)), None) for n in written]
        cuts = [_cut(name, path) for name, path in zip(written, found)]
        most_kept: dict[tuple[str, ...], int] = {}
        for dropped, kept in cuts:
            most_kept[dropped] = max(kept, most_kept.get(dropped, 0))
        for index, (dropped, kept) in enumerate(cuts):
            fellows = max((most_kept.get(dropped[:n], 0) for n in range(len(dropped))), default=0)
            relative = not re.match(r"\s*([/\\]|\w+:|\.\.)", written[index])
            if kept < fellows or (kept == fellows == 1 and relative):
                found[index] = None
        return found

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
        tops = filter(None, (self.find(os.path.dirname(above), parts(name)) for name in new))
        return list(filter(None, (self._mirror(above, top, below) for top in tops)))

    def _mirror(self, own: str, other: str, below: list[str]) -> str | None:
        """`below` under `other`, where valid stands for val unless `own` has a valid too."""
        if (exact := self.find(other, below)) or not is_split(below[0]):
            return exact
        for name in map(os.path.basename, self.listing(other).folders):
            if canonical_split(name) == canonical_split(below[0]) and not self.find(own, [name]):
                return self.find(other, [name, *below[1:]])
        return None


def _cut(written: str, path: str | None) -> tuple[tuple[str, ...], int]:
    """The leading parts of `written` that `path` lacks, and how many parts the two share."""
    names, kept = parts(fold(written)), 0
    for name, real in zip(reversed(names), reversed(parts(fold(path or "")))):
        if name != real:
            break
        kept += 1
    return tuple(names[: len(names) - kept]), kept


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
