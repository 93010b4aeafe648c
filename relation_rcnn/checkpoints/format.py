"""The checkpoint format: Detectron2's, plus the config, class names, photos and a version."""

import base64
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, get_cfg
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from detectron2.utils.file_io import PathManager
from torch import Tensor

from ..data.named_splits import Photos
from ..errors import InputError
from ..outputs.writing import atomic_write
from ..paths import COCO_MODEL
from . import from_torchvision
from .migrations import FORMAT_VERSION, migrate
from .unpickling.untrusted import load_untrusted

PHOTO_BYTES = 8  # of a `photo_key`
WEIGHT_KEYS = ("blobs", "state_dict", "model_state_dict")  # other trainers' names for "model"
ZOO_AUTHOR = "Detectron2 Model Zoo"
COCO_CLASSES = [category["name"] for category in COCO_CATEGORIES if category["isthing"]]


@dataclass
class Checkpoint:
    path: str
    weights: dict[str, Tensor]
    config: dict[str, Any] | None = None  # what differs from Detectron2's defaults
    class_names: list[str] | None = None
    extra: dict[str, Any] = field(default_factory=dict)  # the file's other entries
    requires: dict[str, Any] = field(default_factory=dict)  # settings that hold under any config
    photos: Photos = frozenset()  # what it was trained on; format 1 did not record this

    def stored(self, key: str) -> Any:
        """A dotted key's value in the stored config, or None if it has Detectron2's default."""
        value: Any = self.config
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    @property
    def has_learned_nms(self) -> bool:
        return any(key.startswith("roi_heads.postprocessor.") for key in self.weights)

    @property
    def num_classes(self) -> int | None:
        scores, boxes = (self.weights.get(f"head.{n}.weight") for n in ("cls_score", "bbox_pred"))
        if scores is not None and boxes is not None:  # RetinaNet has a row an anchor and class
            return 4 * len(scores) // len(boxes)
        rows = [len(v) for key, v in self.weights.items() if key.endswith("cls_score.weight")]
        return rows[-1] - 1 if rows else None


def read_checkpoint(path: str) -> Checkpoint:
    """Read one of the project's checkpoints or a stock one, without running code from it.

    Args:
        path: a file, a URL or `coco`. As in Detectron2, `?matching_heuristics=True` after it
            matches the weights to the model's layers by the ends of their names.
    """
    if path == "coco" and not Path(path).is_file():
        path = COCO_MODEL
    file, *query = re.split(r"\?matching_heuristics=(True|False)$", path)
    data = _read(file)
    if not isinstance(data, dict):
        raise InputError(f"{path} is not a checkpoint: it holds a {type(data).__name__}.")
    if "model" not in data:
        weights = next((data[key] for key in WEIGHT_KEYS if key in data), data)
        data = {"model": weights}
        if file.endswith(".pkl"):  # Detectron2's rule for such a file
            data["model"] = {k: v for k, v in weights.items() if not k.endswith("_momentum")}
            data |= {"__author__": "Caffe2", "matching_heuristics": True}
    if "True" in query:
        data["matching_heuristics"] = True
    checkpoint = Checkpoint(path, _tensors(data.pop("model"), path), extra=data)
    if "format_version" in data:
        _describe(checkpoint)
        if from_torchvision.ANCHORS in data["config"]:
            checkpoint.requires = from_torchvision.SETTINGS
    elif from_torchvision.is_torchvision(checkpoint.weights):
        checkpoint = Checkpoint(path, from_torchvision.convert(checkpoint.weights))
        checkpoint.class_names = from_torchvision.coco_names(checkpoint.num_classes)
        classes = {"MODEL.ROI_HEADS.NUM_CLASSES": checkpoint.num_classes}
        checkpoint.requires = from_torchvision.SETTINGS | classes
    elif data.get("__author__") == ZOO_AUTHOR:
        if checkpoint.num_classes == len(COCO_CLASSES):
            checkpoint.class_names = COCO_CLASSES
        elif checkpoint.num_classes == 1 and any("keypoint_head" in k for k in checkpoint.weights):
            checkpoint.class_names = ["person"]
    return checkpoint


def write_checkpoint(
    path: Path,
    weights: dict[str, Tensor],
    cfg: CfgNode,
    class_names: list[str],
    *,
    photos: Photos = frozenset(),
    **extra: Any,
) -> None:
    """`photos` are all that the weights were trained on, in this run and before it."""
    data = {
        "model": {key: value.detach().cpu().contiguous() for key, value in weights.items()},
        "config": json.dumps(_changes(cfg, get_cfg())),
        "class_names": list(class_names),
        "trained_photos": encode_photos(photos),
        "format_version": FORMAT_VERSION,
    }
    with atomic_write(path) as file:
        torch.save(data | extra, file)


def encode_photos(photos: Photos) -> str:
    """The keys as text, at 11 characters a photo."""
    return base64.b64encode(bytes.fromhex("".join(sorted(photos)))).decode()


def decode_photos(text: str) -> Photos:
    data = base64.b64decode(text)
    return frozenset(data[i : i + PHOTO_BYTES].hex() for i in range(0, len(data), PHOTO_BYTES))


def _read(path: str) -> Any:
    try:
        local = Path(PathManager.get_local_path(path))
    except OSError as error:
        raise InputError(f"Could not download {path} ({error}). Pass a local --weights.") from None
    if local.is_dir():
        raise InputError(f"{path} is a folder. Name a checkpoint, such as its model_best.pth.")
    if not local.is_file():
        raise InputError(f"The checkpoint {path} does not exist.")
    try:
        return load_untrusted(local)
    except Exception as error:  # unpickling a damaged file can raise anything
        if name := re.search(r"GLOBAL (\S+)", str(error)):
            cause = f"it refers to {name[1]}, and loading that could run code"
        else:
            cause = "it is damaged, or not a checkpoint"
        raise InputError(f"Cannot open {path}: {cause}.") from error


def _tensors(weights: Any, path: str) -> dict[str, Tensor]:
    arrays = isinstance(weights, dict) and all(
        isinstance(key, str) and isinstance(value, Tensor | np.ndarray | np.number)
        for key, value in weights.items()
    )
    if not arrays or not weights:
        raise InputError(f"{path} is not a checkpoint: it holds no dictionary of weights.")
    return {key.removeprefix("module."): torch.as_tensor(v) for key, v in weights.items()}


def _describe(checkpoint: Checkpoint) -> None:
    data, path = checkpoint.extra, checkpoint.path
    if data["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{path} has format version {data['format_version']!r}, and this release reads "
            f"versions up to {FORMAT_VERSION}. Upgrade Relation R-CNN."
        )
    try:
        checkpoint.config = dict(json.loads(data["config"]))
        checkpoint.class_names = [str(name) for name in data["class_names"]]
        checkpoint.photos = decode_photos(data.get("trained_photos", ""))
        migrate(checkpoint.config, data["format_version"])
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"The description stored in {path} is damaged ({error}).") from None


def _changes(node: CfgNode, stock: CfgNode) -> dict[str, Any]:
    """Leaving out stock values lets the config open under every build of Detectron2."""
    changes = {}
    for key, value in node.items():
        if isinstance(value, CfgNode):
            if (inner := _changes(value, stock.get(key, CfgNode()))) or key not in stock:
                changes[key] = inner
        elif key not in stock or stock[key] != value:
            changes[key] = value
    return changes
