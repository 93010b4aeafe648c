"""The newest result takes the name, and a different one that had it is kept under `earlier`."""

import filecmp
import logging
import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from .writing import numbered

logger = logging.getLogger(__name__)


class Earlier:
    """Keeps what one command replaces in `folder`, in earlier/run, or earlier/run-2 and so on."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._kept = folder, 0

    def replace(self, path: Path, new: Path) -> Path | None:
        """Move `new` to `path`. Returns where a different file that was there is now."""
        if path.is_file() and filecmp.cmp(new, path, shallow=False):
            return None
        aside = self.set_aside(path)
        new.replace(path)
        return aside

    def set_aside(self, path: Path) -> Path | None:
        """Move the file away, if there is one. Returns where it is now."""
        if not path.exists():
            return None
        names = numbered(self._run / path.relative_to(self._folder))
        aside = next(name for name in names if not os.path.lexists(name))
        aside.parent.mkdir(parents=True, exist_ok=True)
        path.rename(aside)
        self._kept += 1
        return aside

    def report(self) -> None:
        """Say where the replaced files are, if there are any."""
        if self._kept:
            logger.info("Files that this replaced: %d. They are now in %s", self._kept, self._run)

    @cached_property
    def _run(self) -> Path:
        (self._folder / "earlier").mkdir(exist_ok=True)
        for run in numbered(self._folder / "earlier/run"):
            with suppress(FileExistsError):  # making it is the test, so no two commands share one
                run.mkdir()
                break
        return run
