"""Where every setting gets its value. Each source here wins over those above it.

1. The defaults: Detectron2's, `add_relation_config`'s, and those of the user's modules.
2. The config file, or a `CfgNode` in its place.
3. The checkpoint. Its stored config applies when no file is given, and always when its run is
   resumed. What its weights need, such as torchvision's normalisation, applies under any file.
4. What is fitted to the data, such as the schedule and mirroring: `Settings.fit`,
   which each command calls from its `*_run.py`, and `training/solver.py` for the schedule.
5. The overrides: KEY VALUE pairs, and the flags that stand for keys.

`Settings.require` is for the few facts that leave no choice, such as the data's number of classes.
"""

import logging
from collections.abc import Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog

from ..data.mirroring import find_mirroring
from ..data.named_splits import Split
from ..errors import InputError
from ..modeling.crowds import (
    ANCHORS_PER_DETECTION,
    PROPOSALS_PER_DETECTION,
    STOCK_LIMIT,
    crowd_limit,
)
from ..modeling.guard import NUM_CLASSES, class_count_keys
from ..outputs.run_folder import earlier_run
from ..paths import FPN, TINY
from .config_checks import check_config, warn_of_undefined
from .defaults import default_config
from .format import Checkpoint, read_checkpoint
from .keywords import is_exported
from .merging import ConfigSource, merge_config, merge_stored, merge_values, parse_overrides
from .unknown_keys import flatten, meant_key
from .user_modules import imported_names

logger = logging.getLogger(__name__)

Weights = str | PathLike[str]
DEVICE, PRECISION = "MODEL.DEVICE", "MODEL.PRECISION"
LIMIT, CROWD_LIMIT = "TEST.DETECTIONS_PER_IMAGE", "TEST.DETECTIONS_PER_CROWDED_IMAGE"
FLIP, TEST_FLIP = "INPUT.RANDOM_FLIP", "TEST.AUG.FLIP"
MIRRORED, SIDED = "INPUT.MIRRORED_CLASSES", "INPUT.SIDED_LABELS"


def default_config_file(device: str) -> str:
    """What `train` takes when it is given neither a config nor weights."""
    return TINY if device == "cpu" else FPN


class Settings:
    """A config, resolved from the sources that the module lists.

    Use `for_weights` or `for_training`. The constructor reads a file and overrides alone.
    Each takes a `CfgNode` in the place of the file, and leaves it unchanged.

    Attributes:
        cfg: the resolved config.
        before_overrides: the config as the defaults, the file and the checkpoint gave it.
        overrides: the overrides, by key.
        checkpoint: the weights that `cfg` names, if it names any.
        resumed: whether `checkpoint` is the last of the run in OUTPUT_DIR.
    """

    def __init__(self, config_file: ConfigSource | None = None, opts: Sequence[Any] = ()) -> None:
        self.overrides = parse_overrides(opts)
        self.checkpoint: Checkpoint | None = None
        self.resumed = False
        self.before_overrides = default_config()
        self._precision_is_inherited = False  # and so was chosen for other hardware
        if config_file:
            self._merge_config(config_file)
        # With no file, a checkpoint may yet bring keys, so `_with` judges all but the plain typos.
        known = flatten(self.before_overrides)
        unknown = [key for key in self.overrides if key not in known and not config_file]
        self._apply_overrides(but=[key for key in unknown if not meant_key(key, known)])

    @classmethod
    def for_weights(
        cls,
        config_file: ConfigSource | None = None,
        weights: Weights | None = None,
        opts: Sequence[Any] = (),
        *,
        training: bool = False,
    ) -> "Settings":
        """With no file, the checkpoint's config is used, or relation_fpn.yaml if it has none.

        With neither a file nor weights, the model is the bundled one. With `training`, the
        settings that matter only in training are checked too.
        """
        weights = weights or parse_overrides(opts).get("MODEL.WEIGHTS")
        config_file = config_file or (None if weights else TINY)
        settings = cls(config_file, opts)  # first, so that a typo does not wait for a download
        warn_of_undefined(settings.cfg)
        checkpoint = _read(weights or settings.cfg.MODEL.WEIGHTS)
        base = settings.before_overrides
        if checkpoint and not config_file:
            if checkpoint.config is None:
                merge_config(base, FPN)
            else:
                merge_stored(base, checkpoint)
                settings._precision_is_inherited = True
                base.TEST.EVAL_PERIOD = 0  # it was fitted to that run's length
                settings._validate_as_trained(checkpoint)
        if "DATASETS.ROOT" in settings.overrides:  # --data takes the place of the file's datasets
            base.DATASETS.TRAIN = base.DATASETS.TEST = ()
        return settings._with(checkpoint, training=training)

    @classmethod
    def for_training(
        cls,
        config_file: ConfigSource | None,
        weights: Weights | None,
        opts: Sequence[Any],
        resume: bool,
    ) -> "Settings":
        """As `for_weights`, but the default file suits the device, and a run can be resumed."""
        typed = cls(config_file, opts)
        last = earlier_run(Path(typed.cfg.OUTPUT_DIR), resume)
        if last is None:
            names_data = config_file or any(key.startswith("DATASETS.") for key in typed.overrides)
            if resume and not names_data:
                raise InputError(f"{typed.cfg.OUTPUT_DIR} holds no run to resume. Check --output.")
            if not (config_file or weights or typed.overrides.get("MODEL.WEIGHTS")):
                device = typed.cfg.MODEL.DEVICE
                config_file = default_config_file(device)
                logger.info("Config: %s, the default on %s.", Path(config_file).name, device)
            return cls.for_weights(config_file, weights, opts, training=True)

        checkpoint = read_checkpoint(last)
        if checkpoint.config is not None:
            logger.info("Settings come from %s; only overrides and flags change them.", last)
            base = typed.before_overrides = default_config()
            merge_stored(base, checkpoint, whole_run=True)
            typed._precision_is_inherited = checkpoint.stored(DEVICE) != "cpu"
            base.MODEL.DEVICE, base.OUTPUT_DIR = typed.cfg.MODEL.DEVICE, typed.cfg.OUTPUT_DIR
        elif not config_file:
            merge_config(typed.before_overrides, FPN)
        typed.resumed = True
        return typed._with(checkpoint, training=True)

    def fit(self, key: str, value: Any) -> bool:
        """Set a key to what suits the data, unless it is overridden. Returns whether it was set."""
        if key in self.overrides:
            return False
        self.require(key, value)
        return True

    def require(self, key: str, value: Any) -> None:
        """Set a key to the only value that can work. RetinaNet and PointRend count classes too."""
        keys = class_count_keys(self.cfg) if key == NUM_CLASSES else [key]
        merge_values(self.cfg, dict.fromkeys(keys, value))

    def fit_to_crowds(self, most_objects: int) -> None:
        """Let each crowded image have a detection limit of its own, unless one is overridden."""
        needed = crowd_limit(most_objects)
        crowded = 0 <= self.cfg.TEST.DETECTIONS_PER_IMAGE < needed and LIMIT not in self.overrides
        if self.fit(CROWD_LIMIT, needed if crowded else 0) and crowded:
            logger.info("Crowded images get room for more detections, up to %d.", needed)

    def fit_mirroring(self, splits: Sequence[Split], class_names: list[str]) -> None:
        """Swap the classes that mirroring turns into each other, or switch mirroring off.

        What was decided for a checkpoint's own data does not count, unless its run is resumed.

        Args:
            splits: the data to train on.
            class_names: the model's classes, which INPUT.MIRRORED_CLASSES will index.
        """
        if self.resumed:
            return
        cfg, written = self.cfg, self.before_overrides
        self.fit(FLIP, "horizontal" if written.INPUT.SIDED_LABELS else written.INPUT.RANDOM_FLIP)
        self.fit(TEST_FLIP, written.INPUT.SIDED_LABELS or written.TEST.AUG.FLIP)
        self.require(SIDED, False)
        found = find_mirroring(class_names, splits, keypoints=cfg.MODEL.KEYPOINT_ON)
        self.fit(MIRRORED, found.classes)
        if found.allowed or MIRRORED in self.overrides:
            swapped = found.reason and MIRRORED not in self.overrides
            if swapped and cfg.INPUT.RANDOM_FLIP == "horizontal":
                logger.info("Mirrored images swap these classes: %s.", found.reason)
            return
        self.fit(TEST_FLIP, False)
        if cfg.INPUT.RANDOM_FLIP != "horizontal":
            return
        if self.fit(FLIP, "none"):
            self.require(SIDED, True)
            logger.info("Images are not mirrored, because %s.", found.reason)
        else:
            logger.info("Images are mirrored, as %s asks, although %s.", FLIP, found.reason)

    def fit_test_mirroring(self, class_names: list[str], splits: Sequence[Split] = ()) -> None:
        """Leave out TEST.AUG's mirrored views if these classes, or this data, forbid them."""
        test = self.cfg.TEST.AUG
        if test.ENABLED and test.FLIP and MIRRORED not in self.overrides:
            found = find_mirroring(class_names, splits)
            unswapped = found.classes != tuple(self.cfg.INPUT.MIRRORED_CLASSES)
            if (unswapped or not found.allowed) and self.fit(TEST_FLIP, False):
                cause = f"the model was not trained to swap {found.reason}"
                cause = cause if found.allowed else found.reason
                logger.info("TEST.AUG has no mirrored views, because %s.", cause)

    def _validate_as_trained(self, checkpoint: Checkpoint) -> None:
        """With no other data, take the run's validation sets if the imports register them."""
        names = tuple(checkpoint.stored("DATASETS.TEST") or ())
        has_data = any(key.startswith("DATASETS.") for key in self.overrides)
        if imported_names() and not has_data and all(name in DatasetCatalog for name in names):
            self.before_overrides.DATASETS.TEST = names

    def _mirror_as_trained(self, checkpoint: Checkpoint) -> None:
        """Under any config file, the weights know mirrored images only as training showed them."""
        self.fit(MIRRORED, checkpoint.stored(MIRRORED) or ())
        if checkpoint.stored(FLIP) not in (None, "horizontal"):
            self.fit(TEST_FLIP, False)
        elif not checkpoint.stored(MIRRORED):
            self.fit_test_mirroring(checkpoint.class_names or [])

    def _tile_as_trained(self, checkpoint: Checkpoint) -> None:
        """Under any config file, the weights know objects at the scale that they were shown."""
        side, tile = checkpoint.stored("INPUT.TILE.SIDE"), self.cfg.INPUT.TILE
        if side and not tile.SIDE:
            self.fit("INPUT.TILE.SIDE", side)
            if checkpoint.stored("INPUT.TILE.ENABLED"):
                self.fit("INPUT.TILE.ENABLED", True)

    def _fit_proposals(self) -> None:
        """Raise the RPN's proposals to suit a raised detection limit."""
        limit, rpn = self.cfg.TEST.DETECTIONS_PER_IMAGE, self.cfg.MODEL.RPN
        # A file that chose both numbers is left alone, unless its proposals cannot fill the limit.
        if limit > STOCK_LIMIT and (LIMIT in self.overrides or limit > rpn.POST_NMS_TOPK_TEST):
            for stage, factor in (
                ("POST", PROPOSALS_PER_DETECTION),
                ("PRE", ANCHORS_PER_DETECTION),
            ):
                for key in (f"{stage}_NMS_TOPK_TEST", f"{stage}_NMS_TOPK_TRAIN"):
                    if rpn[key] < factor * limit and self.fit(f"MODEL.RPN.{key}", factor * limit):
                        logger.info("Raised MODEL.RPN.%s to %d, to suit %s.", key, rpn[key], LIMIT)

    def _merge_config(self, source: ConfigSource) -> None:
        """A dump's GPU, which is also Detectron2's default, gives way if this machine has none."""
        model = self.before_overrides.MODEL
        own_device = model.DEVICE
        dumped = merge_config(self.before_overrides, source)
        if dumped.get(DEVICE) == model.DEVICE and str(model.DEVICE).startswith("cuda"):
            model.DEVICE = "cpu" if own_device == "cpu" else model.DEVICE
            self._precision_is_inherited = dumped.get(PRECISION) == model.PRECISION

    def _with(self, checkpoint: Checkpoint | None, *, training: bool) -> "Settings":
        self.checkpoint = checkpoint
        if checkpoint:
            merge_values(self.before_overrides, checkpoint.requires)
        self._apply_overrides()
        self.cfg.MODEL.WEIGHTS = checkpoint.path if checkpoint else ""
        check_config(self.cfg, training=training)
        self.require(NUM_CLASSES, flatten(self.cfg)[class_count_keys(self.cfg)[0]])
        model = self.cfg.MODEL
        is_half = model.PRECISION in ("float16", "bfloat16")
        if self._precision_is_inherited and is_half and model.DEVICE.startswith("cpu"):
            self.fit(PRECISION, "auto")  # most CPUs only emulate it, many times slower
        self._fit_proposals()
        if checkpoint and checkpoint.config is not None and not self.resumed:
            self._mirror_as_trained(checkpoint)
            self._tile_as_trained(checkpoint)
        return self

    def _apply_overrides(self, but: Sequence[str] = ()) -> None:
        self.cfg = self.before_overrides.clone()
        merge_values(self.cfg, {k: v for k, v in self.overrides.items() if k not in but})


def _read(weights: Weights) -> Checkpoint | None:
    if is_exported(weights):
        raise InputError(f"{weights} is an exported model; this needs a PyTorch checkpoint.")
    return read_checkpoint(fspath(weights)) if weights else None
