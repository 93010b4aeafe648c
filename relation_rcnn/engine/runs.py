"""A training run's folder, which a new run never takes over."""

import logging
from pathlib import Path

from ..errors import InputError

logger = logging.getLogger(__name__)

LAST_CHECKPOINT = "last_checkpoint"  # Detectron2's pointer file


def earlier_run(output: Path, resume: bool) -> str | None:
    """The checkpoint to resume from, if any."""
    pointer = output / LAST_CHECKPOINT
    if resume and pointer.is_file():
        return str(output / pointer.read_text(encoding="utf-8").strip())
    if any(output.glob("model_*.pth")):
        way_on = "add --resume to go on with it, or " if pointer.is_file() else ""
        raise InputError(f"{output} holds an earlier run: {way_on}choose another output folder.")
    if resume:
        logger.info("%s has no checkpoint to resume from, so a new run starts.", output)
    return None
