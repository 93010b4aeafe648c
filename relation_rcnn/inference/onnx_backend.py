"""An exported detector in Detectron2's terms: its config, and its results as `Instances`."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances

from ..checkpoints.merging import ConfigSource, merge_values
from ..checkpoints.settings import Settings
from ..errors import InputError
from ..outputs.box_masks import BoxMasks
from ..outputs.detections import DetectionArrays
from .exported.onnx_file import OnnxFile


def require_onnx() -> None:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise InputError("Exporting needs two more packages: pip install onnx onnxruntime")


def exported_config(weights: str, config_file: ConfigSource | None, opts: Sequence[Any]) -> CfgNode:
    """An exported model is fixed, so its config can only name data and an output folder."""
    settings = Settings(None, opts)
    fixed = [key for key in settings.overrides if not key.startswith(("DATASETS.", "OUTPUT_DIR"))]
    if config_file or fixed:
        setting = "A config" if config_file else fixed[0]
        raise InputError(f"{setting} cannot change {weights}: pass it to `export` instead.")
    merge_values(settings.cfg, settings.overrides)  # no checkpoint follows that could bring a key
    return settings.cfg


class OnnxBackend(OnnxFile):
    """Does `TorchBackend`'s job with an exported file."""

    def run(self, inputs: list[np.ndarray]) -> list[Instances]:
        return [_as_instances(found) for found in super().run(inputs)]


def _as_instances(arrays: DetectionArrays) -> Instances:
    boxes, scores, classes = map(torch.from_numpy, (arrays.boxes, arrays.scores, arrays.classes))
    size = arrays.image_size
    found = Instances(size, pred_boxes=Boxes(boxes), scores=scores, pred_classes=classes)
    if arrays.masks is not None:
        found.pred_masks = BoxMasks(torch.from_numpy(arrays.masks), boxes, size)
    if arrays.keypoints is not None:
        found.pred_keypoints = torch.from_numpy(arrays.keypoints)
    return found
