"""Where every setting gets its value. Each source here wins over those above it.

1. The defaults: Detectron2's, and `add_relation_config`'s.
2. The config file.
3. The checkpoint. Its stored config applies when no file is given, and always when its run is
   resumed. What its weights need, such as torchvision's normalisation, applies under any file.
4. What is fitted to the data, such as the schedule and the detection limit: `Settings.fit`.
5. The overrides: KEY VALUE pairs, and the flags that stand for keys.

`Settings.require` is for the few facts that leave no choice, such as the data's number of classes.
"""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, get_cfg

from ..config import add_relation_config
from ..errors import InputError
from ..outputs.run_folder import earlier_run
from ..paths import FPN, TINY
from .format import Checkpoint, read_checkpoint
from .merging import flatten, merge_file, merge_stored, merge_values, parse_overrides

logger = logging.getLogger(__name__)

# A checkpoint's data and output folder belong to its own run.
MODEL_SECTIONS = ("MODEL", "INPUT", "TEST", "SOLVER", "DATALOADER", "SEED")
LIMIT, STOCK_LIMIT = "TEST.DETECTIONS_PER_IMAGE", 100


def default_config() -> CfgNode:
    """Detectron2's defaults with the project's keys, on a GPU if there is one."""
    cfg = get_cfg()
    add_relation_config(cfg)
    cfg.MODEL.DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
    return cfg


def is_exported(weights: str | None) -> bool:
    return (weights or "").lower().endswith(".onnx")


class Settings:
    """A config, resolved from the sources that the module lists.

    Use `for_weights` or `for_training`. The constructor reads a file and overrides alone.

    Attributes:
        cfg: the resolved config.
        before_overrides: the config as the defaults, the file and the checkpoint gave it.
        overrides: the overrides, by key.
        checkpoint: the weights that `cfg` names, if it names any.
        resumed: whether `checkpoint` is the last of the run in OUTPUT_DIR.
    """

    def __init__(self, config_file: str | None = None, opts: Sequence[Any] = ()) -> None:
        self.overrides = parse_overrides(opts)
        self.checkpoint: Checkpoint | None = None
        self.resumed = False
        self.before_overrides = default_config()
        if config_file:
            merge_file(self.before_overrides, config_file)
        self._apply_overrides()

    @classmethod
    def for_weights(
        cls, config_file: str | None = None, weights: str | None = None, opts: Sequence[Any] = ()
    ) -> "Settings":
        """With no file, the checkpoint's config is used, or relation_fpn.yaml if it has none.

        With neither a file nor weights, the model is the bundled one.
        """
        weights = weights or parse_overrides(opts).get("MODEL.WEIGHTS")
        config_file = config_file or (None if weights else TINY)
        settings = cls(config_file, opts)  # first, so that a typo does not wait for a download
        checkpoint = _read(weights or settings.cfg.MODEL.WEIGHTS)
        base = settings.before_overrides
        if checkpoint and not config_file:
            if checkpoint.config is None:
                merge_file(base, FPN)
            else:
                merge_stored(base, checkpoint, MODEL_SECTIONS)
                base.TEST.EVAL_PERIOD = 0  # it was fitted to that run's length
        if "DATASETS.ROOT" in settings.overrides:  # --data takes the place of the file's datasets
            base.DATASETS.TRAIN = base.DATASETS.TEST = ()
        return settings._with(checkpoint)

    @classmethod
    def for_training(
        cls, config_file: str | None, weights: str | None, opts: Sequence[Any], resume: bool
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
                config_file = TINY if device == "cpu" else FPN
                logger.info("Config: %s, the default on %s.", Path(config_file).name, device)
            return cls.for_weights(config_file, weights, opts)

        checkpoint = read_checkpoint(last)
        if checkpoint.config is not None:
            logger.info("Settings come from %s; only overrides and flags change them.", last)
            base = typed.before_overrides = default_config()
            merge_stored(base, checkpoint, list(checkpoint.config))
            base.MODEL.DEVICE, base.OUTPUT_DIR = typed.cfg.MODEL.DEVICE, typed.cfg.OUTPUT_DIR
        elif not config_file:
            merge_file(typed.before_overrides, FPN)
        typed.resumed = True
        return typed._with(checkpoint)

    def fit(self, key: str, value: Any) -> bool:
        """Set a key to what suits the data, unless it is overridden. Returns whether it was set."""
        if key in self.overrides:
            return False
        self.require(key, value)
        return True

    def require(self, key: str, value: Any) -> None:
        """Set a key to the only value that can work."""
        merge_values(self.cfg, {key: value})

    def fit_to_crowds(self, most_objects: int = 0) -> None:
        """Fit the detection limit to the most crowded image, and the proposals to that limit."""

        def raise_to(key: str, value: int) -> bool:
            if not (0 <= flatten(self.cfg)[key] < value and self.fit(key, value)):
                return False
            logger.info("Raised %s to %d, to make room for crowded images.", key, value)
            return True

        crowded = most_objects > STOCK_LIMIT
        raised = crowded and raise_to(LIMIT, math.ceil(1.2 * most_objects / 100) * 100)
        limit, proposals = (
            self.cfg.TEST.DETECTIONS_PER_IMAGE,
            self.cfg.MODEL.RPN.POST_NMS_TOPK_TEST,
        )
        # A file that chose both numbers is left alone, unless its proposals cannot fill the limit.
        if limit > STOCK_LIMIT and (raised or LIMIT in self.overrides or limit > proposals):
            for mode in ("TEST", "TRAIN"):
                raise_to(f"MODEL.RPN.POST_NMS_TOPK_{mode}", 3 * limit)
                raise_to(f"MODEL.RPN.PRE_NMS_TOPK_{mode}", 6 * limit)

    def _with(self, checkpoint: Checkpoint | None) -> "Settings":
        self.checkpoint = checkpoint
        if checkpoint:
            merge_values(self.before_overrides, checkpoint.requires)
        self._apply_overrides()
        self.cfg.MODEL.WEIGHTS = checkpoint.path if checkpoint else ""
        _check(self.cfg)
        self.fit_to_crowds()
        return self

    def _apply_overrides(self) -> None:
        self.cfg = self.before_overrides.clone()
        merge_values(self.cfg, self.overrides)


def _read(weights: str) -> Checkpoint | None:
    if is_exported(weights):
        raise InputError(f"{weights} is an exported model; this needs a PyTorch checkpoint.")
    return read_checkpoint(weights) if weights else None


def _check(cfg: CfgNode) -> None:
    defaults = flatten(default_config())
    for key, value in flatten(cfg).items():
        if value is None and defaults[key] is not None:
            raise InputError(f"The config gives {key} no value.")
    try:
        device = torch.device(cfg.MODEL.DEVICE)
    except RuntimeError:
        raise InputError(f"MODEL.DEVICE is {cfg.MODEL.DEVICE!r}; use cpu or cuda.") from None
    if device.type == "cuda" and not torch.cuda.is_available():
        raise InputError("MODEL.DEVICE is cuda, but PyTorch finds no GPU. Set MODEL.DEVICE cpu.")
    if cfg.MODEL.LOAD_PROPOSALS:
        raise InputError("MODEL.LOAD_PROPOSALS works only with Detectron2's own DefaultTrainer.")
