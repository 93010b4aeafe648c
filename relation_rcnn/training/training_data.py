"""The splits that a run trains and validates on, and the scale at which it sees them."""

import logging
import math
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from detectron2.config import CfgNode

from ..checkpoints.settings import Settings
from ..data.formats.class_names import respelled
from ..data.named_splits import Datasets, Photos, Split, photos_in
from ..inference.resizing import scale_of
from ..inference.tiles.tile_sides import native_side, trained_side
from ..inference.tiles.windows import corners

logger = logging.getLogger(__name__)

TILED, SIDE = "INPUT.TILE.ENABLED", "INPUT.TILE.SIDE"
# Sizes in pixels after resizing, of the object that a quarter of all objects are smaller than.
TOO_SMALL, LARGE_ENOUGH = 12, 32
LEAST_GAIN = 2  # tiles are not worth their time unless they enlarge the objects this much


@dataclass(frozen=True)
class TrainingData:
    """
    Attributes:
        train: the training splits, which all index `class_names`.
        validation: the validation splits, each with its own classes.
        photos: those of `train`, and those that the starting weights were trained on.
        tile: the side of the tiles that are trained on, or 0 for whole images.
    """

    train: list[Split]
    validation: list[Split]
    photos: Photos = frozenset()
    tile: int = 0

    @classmethod
    def open(cls, cfg: CfgNode, datasets: Datasets | None = None) -> "TrainingData":
        """Read and check what `cfg.DATASETS` names, unless that is open already as `datasets`."""
        datasets = datasets or Datasets(cfg)
        train, validation = datasets.train(), datasets.test()
        names: list[str] = []
        for split in train:
            names = list(dict.fromkeys(names + respelled(split.classes, names)))
        photos = datasets.trained | photos_in(train)
        return cls([split.with_classes(names) for split in train], validation, photos)

    @property
    def class_names(self) -> list[str]:
        return self.train[0].classes

    @property
    def num_images(self) -> int:
        """The examples in an epoch. An image counts as its tiles, or its objects if fewer."""
        records = [record for split in self.train for record in split.records]
        if not self.tile:
            return len(records)
        tiles = (math.ceil(r["width"] * r["height"] / self.tile**2) for r in records)
        return sum(min(count, len(r["annotations"]) or 1) for count, r in zip(tiles, records))


def fit_tiles(settings: Settings, data: TrainingData) -> TrainingData:
    """Store the scale of training, and train on tiles if resizing makes the objects too small.

    What was decided for a checkpoint's own data does not count, unless its run is resumed.
    """
    options, start = settings.cfg.INPUT, settings.checkpoint
    inherited = start and start.stored(TILED) and TILED not in settings.overrides
    asked = options.TILE.ENABLED and not inherited
    chosen_side = asked and options.TILE.SIDE not in (0, start and start.stored(SIDE))
    if not (settings.resumed or chosen_side):
        usual, shrunk, original = _scale_and_sizes(data, options)
        kept = min(LARGE_ENOUGH / max(original, 1), 1)  # enlarging would add no detail
        needed = bool(shrunk < TOO_SMALL and kept >= LEAST_GAIN * usual)
        settings.fit(TILED, asked or needed)
        scale = max(kept, usual) if options.TILE.ENABLED else usual
        settings.fit(SIDE, round(native_side(options) / scale))
        if needed:
            logger.info(
                "Resizing whole images leaves a quarter of the objects under %.0f pixels.",
                math.ceil(shrunk),
            )
    if not options.TILE.ENABLED:
        return data
    data = replace(data, tile=trained_side(options))
    logger.info(
        "Training on windows of %d pixels, %d an epoch. The checkpoints detect on such tiles.",
        *(data.tile, data.num_images),
    )
    return data


def _scale_and_sizes(data: TrainingData, options: CfgNode) -> tuple[float, float, float]:
    """The median factor of resizing, and the lower quartile of the objects after it and before."""
    records = [record for split in data.train for record in split.records]
    factor = cache(partial(scale_of, options=options))
    scales = [factor(record["height"], record["width"]) for record in records]
    sizes = [np.sqrt((b[:, 2:] - b[:, :2]).prod(axis=1)) for b in map(corners, records)]
    shrunk = np.concatenate([scale * each for scale, each in zip(scales, sizes)])
    after, before = np.quantile([shrunk, np.concatenate(sizes)], 0.25, axis=1)
    return float(np.median(scales)), after, before
