"""A training run's folder, which a new run never takes over."""

import logging
from pathlib import Path

from ..errors import InputError
from .writing import atomic_write

logger = logging.getLogger(__name__)

LAST_CHECKPOINT = "last_checkpoint"  # Detectron2's pointer file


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
