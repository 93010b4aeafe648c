"""Which photos a checkpoint was trained on, so that they do not pass for held-out ones."""

import logging
import os
from pathlib import Path

from ..data.dataset import Record
from ..data.loading import load_dataset_together
from ..data.named_splits import INFERRED, Datasets, Photos, photos_of
from ..data.splits import choose_shuffled
from ..errors import InputError
from .format import Checkpoint
from .settings import Settings

logger = logging.getLogger(__name__)

_SHORTEST_RUN = 10  # seconds; files that arrived closer together than this were copied together


def open_datasets(settings: Settings) -> Datasets:
    """The data that the settings name, which knows what their checkpoint was trained on."""
    checkpoint, root = settings.checkpoint, settings.cfg.DATASETS.ROOT
    if checkpoint is None:
        return Datasets(settings.cfg)
    return Datasets(settings.cfg, trained_photos(checkpoint, root, resumed=settings.resumed))


def trained_photos(checkpoint: Checkpoint, root: str = "", *, resumed: bool = False) -> Photos:
    """The photos that a checkpoint was trained on.

    Format 1 stored only its dataset's folder, so its photos are inferred, and include `INFERRED`.
    That folder is read and split again, or `root` is, if the folder has moved there. A run that is
    `resumed` trains on the images that were added since, so they count too.
    """
    if checkpoint.extra.get("format_version") != 1:
        return checkpoint.photos
    own = checkpoint.stored("DATASETS.ROOT")
    folder = root if resumed or _is_own_data(checkpoint, root) else own
    records = _trained_records(checkpoint, folder, resumed) if folder else []
    if own and not records:
        message = "%s was trained on %s, which is not here, so this is taken to be other data."
        logger.info(message, checkpoint.path, own)
    return photos_of(records) | {INFERRED}


def _trained_records(checkpoint: Checkpoint, folder: str, resumed: bool) -> list[Record]:
    try:
        dataset = load_dataset_together(
            folder,
            checkpoint.stored("DATASETS.FORMAT") or None,
            keypoints=bool(checkpoint.stored("MODEL.KEYPOINT_ON")),
            hold_out="shuffled",
        )
    except (InputError, OSError):  # the data is not on this machine, or not as it was
        return []
    same_classes = set(dataset.classes) <= set(checkpoint.class_names or [])
    if not (resumed or same_classes or os.path.exists(checkpoint.stored("DATASETS.ROOT"))):
        return []
    every = dataset.splits.get("train", []) + (dataset.splits["val"] if dataset.held_out else [])
    earlier = _there_before(checkpoint.path, every)
    held_out = choose_shuffled(earlier, 0) if dataset.held_out else set()
    return [r for r in (every if resumed else earlier) if r["file_name"] not in held_out]


def _there_before(checkpoint: str, records: list[Record]) -> list[Record]:
    """The records whose images are older than the checkpoint, or all if the times do not tell.

    An image that was moved or unpacked into the folder keeps its modification time, so the time
    of its last change of status is tried first. Copying the whole folder renews that one.
    """
    if not os.path.isfile(checkpoint):
        return records
    written = os.path.getmtime(checkpoint)
    statuses = [os.stat(record["file_name"]) for record in records]
    for times in ([s.st_ctime for s in statuses], [s.st_mtime for s in statuses]):
        before, after = [t for t in times if t <= written], [t for t in times if t > written]
        if len(before) > 1 and after and min(after) - max(before) > _SHORTEST_RUN:
            return [record for record, time in zip(records, times) if time <= written]
    return records


def _is_own_data(checkpoint: Checkpoint, root: str) -> bool:
    """Whether `root` is the checkpoint's dataset, or has the name of that folder, which is gone."""
    own = checkpoint.stored("DATASETS.ROOT")
    if not (own and root):
        return False
    if os.path.exists(own):
        return os.path.realpath(own) == os.path.realpath(root)
    return Path(own).name == Path(os.path.abspath(root)).name
