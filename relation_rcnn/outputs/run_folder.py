"""A training run's folder, which a new run never takes over."""

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detectron2.utils import comm
from filelock import FileLock, Timeout

from ..errors import InputError
from .writing import atomic_write

logger = logging.getLogger(__name__)

LAST_CHECKPOINT = "last_checkpoint"  # Detectron2's pointer file
LOCK = ".lock"
_held: ContextVar[tuple[Path, ...]] = ContextVar("held", default=())


@dataclass(frozen=True)
class Run:
    """What `train` and `upgrade` return.

    Attributes:
        output: the run's folder.
        weights: its model_final.pth.
        best_weights: its model_best.pth or, if it has none, `weights`.
        results: how `weights` scored on the validation data, as in results.json, such as
            `results["bbox"]["AP"]`. It is empty if there was no such data.
    """

    output: Path
    weights: Path
    best_weights: Path
    results: dict[str, Any] = field(repr=False)

    @classmethod
    def in_folder(cls, output: Path) -> "Run":
        final, best, scores = (
            output / name for name in ("model_final.pth", "model_best.pth", "results.json")
        )
        results = json.loads(scores.read_bytes()) if scores.is_file() else {}
        return cls(output, final, best if best.is_file() else final, results)


@contextmanager
def claimed(output: Path) -> Iterator[None]:
    """A context in which no other command can claim the folder. All of a run's processes enter it.

    The lock is the operating system's, so it ends with its process, however that ends. A folder
    that was made for the lock alone is removed again.
    """
    folder = output.resolve()
    if folder in _held.get():
        yield
        return
    with ExitStack() as stack:
        refusal: Exception | None = None
        try:
            if comm.is_main_process():
                stack.enter_context(_locked(folder))
        except Timeout:
            refusal = InputError(
                f"{output} is in use by a run that has not ended: choose another output folder."
            )
        except OSError as error:
            refusal = error
        if refusal := comm.all_gather(refusal)[0]:
            raise refusal
        stack.callback(_held.reset, _held.set((*_held.get(), folder)))
        yield


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / LOCK, timeout=0):
        try:
            yield
        finally:
            if made and [path.name for path in folder.iterdir()] == [LOCK]:
                with suppress(OSError):
                    (folder / LOCK).unlink()
                    for path in made:
                        path.rmdir()


def holds_run(output: Path) -> bool:
    """Whether a training run, finished or not, or an upgrade has written to the folder."""
    return any((output / name).exists() for name in ("metrics.json", "upgrade.json"))


def earlier_run(output: Path, resume: bool) -> str | None:
    """The checkpoint to resume from, if any."""
    pointer = output / LAST_CHECKPOINT
    if resume and pointer.is_file():
        return str(output / pointer.read_text(encoding="utf-8").strip())
    other_way = "add --resume to go on with it, or " if pointer.is_file() else ""
    refuse_earlier_run(output, other_way)
    if resume:
        logger.info("Nothing to resume in %s: using the config's weights.", output)
    return None


def point_to_last(checkpoint: Path) -> None:
    """Make this the checkpoint that its run resumes from."""
    with atomic_write(checkpoint.with_name(LAST_CHECKPOINT)) as file:
        file.write(checkpoint.name.encode())


def refuse_earlier_run(output: Path, other_way: str = "") -> None:
    if any(output.glob("model_*.pth")):
        raise InputError(f"{output} holds an earlier run: {other_way}choose another output folder.")
