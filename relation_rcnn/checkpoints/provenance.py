"""Which photos a checkpoint was trained on, so that they do not pass for held-out ones."""

import logging
import os
from pathlib import Path

from detectron2.config import CfgNode

from ..data import load_dataset
from ..data.named_splits import Datasets, Photos, photos_of
from ..errors import InputError
from .format import Checkpoint
from .settings import Settings

logger = logging.getLogger(__name__)


def open_datasets(settings: Settings) -> Datasets:
    """The data that the settings name, which knows what their checkpoint was trained on."""
    checkpoint, root = settings.checkpoint, settings.cfg.DATASETS.ROOT
    if checkpoint is None or settings.resumed:  # a run's own config gives its split
        return Datasets(settings.cfg, checkpoint.photos if checkpoint else frozenset())
    photos = trained_photos(checkpoint, root)
    shuffled = checkpoint.stored("DATASETS.HOLD_OUT") == "shuffled"
    if photos and shuffled and _holds_most_of(photos, settings.cfg):
        settings.fit("DATASETS.HOLD_OUT", "shuffled")  # another split would be mostly trained on
    if not photos and (own := checkpoint.stored("DATASETS.ROOT")):
        message = "%s was trained on %s, which is not here, so this is taken to be other data."
        logger.info(message, checkpoint.path, own)
    return Datasets(settings.cfg, photos)


def trained_photos(checkpoint: Checkpoint, root: str = "") -> Photos:
    """The photos that a checkpoint was trained on, as far as they can be known.

    Format 1 stored only its dataset's folder. That folder is read and split again, or `root` is,
    if the folder has moved there.
    """
    own = checkpoint.stored("DATASETS.ROOT")
    if checkpoint.photos or not own:
        return checkpoint.photos
    try:
        dataset = load_dataset(
            root if _is_own_data(checkpoint, root) else own,
            checkpoint.stored("DATASETS.FORMAT") or None,
            keypoints=bool(checkpoint.stored("MODEL.KEYPOINT_ON")),
            hold_out=checkpoint.stored("DATASETS.HOLD_OUT") or "stable",
        )
    except (InputError, OSError):  # the data is not on this machine, or not as it was
        return frozenset()
    same_classes = set(dataset.classes) <= set(checkpoint.class_names or [])
    same = same_classes or os.path.exists(own)
    return photos_of(dataset.splits.get("train", []) if same else [])


def _holds_most_of(photos: Photos, cfg: CfgNode) -> bool:
    """Whether the config's dataset is the one that these photos are from, or a copy of it."""
    if not cfg.DATASETS.ROOT:
        return False
    options = {"keypoints": cfg.MODEL.KEYPOINT_ON, "hold_out": "none"}
    dataset = load_dataset(cfg.DATASETS.ROOT, cfg.DATASETS.FORMAT or None, **options)
    return 2 * len(photos & photos_of(dataset.splits.get("train", []))) > len(photos)


def _is_own_data(checkpoint: Checkpoint, root: str) -> bool:
    """Whether `root` is the checkpoint's dataset, or has the name of that folder, which is gone."""
    own = checkpoint.stored("DATASETS.ROOT")
    if not (own and root):
        return False
    if os.path.exists(own):
        return os.path.realpath(own) == os.path.realpath(root)
    return Path(own).name == Path(os.path.abspath(root)).name
