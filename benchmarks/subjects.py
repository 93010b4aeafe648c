"""The models and inputs that the speed benchmarks time."""

from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor

from relation_rcnn import export
from relation_rcnn.checkpoints.building import load_model
from relation_rcnn.checkpoints.format import write_checkpoint
from relation_rcnn.checkpoints.keywords import as_opts
from relation_rcnn.checkpoints.settings import Settings
from relation_rcnn.checkpoints.unknown_keys import flatten
from relation_rcnn.layers.predictions import Predictions
from relation_rcnn.paths import FPN

from .timing import DEVICE

STOCK: dict[str, Any] = {
    "MODEL.ROI_HEADS.FILTER_PROPOSALS": False,
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "MODEL.REFINER.ENABLED": False,
    "MODEL.POSTPROCESSOR.NAME": "NMS",
}


def config(file: str | None, weights: str | None, settings: dict[str, Any]) -> CfgNode:
    return Settings.for_weights(file, weights, as_opts(settings)).cfg


def input_settings(r50: str) -> dict[str, Any]:
    """Where the benchmarks' R50-FPN differs from the model zoo's: its normalisation and stride."""
    keys = "MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD", "MODEL.RESNETS.STRIDE_IN_1X1", "INPUT.FORMAT"
    trained = flatten(config(None, r50, {}))
    return {key: trained[key] for key in keys}


def with_every_part(upgraded_r50: str, path: Path) -> str:
    """The upgraded R50-FPN under relation_fpn.yaml, which adds the relation head and 800 px."""
    settings = Settings.for_weights(FPN, upgraded_r50, as_opts(input_settings(upgraded_r50)))
    cfg, model, names = load_model(settings)
    weights = model.state_dict()
    for name, value in weights.items():
        if ".relations." in name and name.endswith("value.weight"):
            value.fill_(1e-9)  # it changes no detection, but a module at zero would be skipped
    write_checkpoint(path, weights, cfg, names)
    return str(path)


def exported(weights: str, path: Path, int8_data: Path | None = None) -> str:
    """The model as an ONNX file, in int8 if there is data for that. An existing file is kept."""
    if not path.exists():
        export(weights=weights, output=path, data=int8_data, int8=int8_data is not None)
    return str(path.resolve())


def clustered_boxes(count: int, objects: int = 30) -> Tensor:
    """Proposals as an RPN gives them: scattered around a few objects in a 1,000 x 800 image."""
    torch.manual_seed(0)
    centre, size = (
        torch.rand(objects, 2) * torch.tensor([1000, 800]),
        30 + torch.rand(objects, 2) * 200,
    )
    owner = torch.arange(count) % objects
    centre = centre[owner] + 0.12 * size[owner] * torch.randn(count, 2)
    size = size[owner] * (0.15 * torch.randn(count, 2)).exp()
    return torch.cat([centre - size / 2, centre + size / 2], dim=1).to(DEVICE)


def predictions(count: int, classes: int, objects: int = 30) -> Predictions:
    """Every proposal is a candidate in its object's class."""
    boxes = clustered_boxes(count, objects)
    scores = torch.rand(count, classes) * 1e-4
    scores[torch.arange(count), torch.arange(count) % objects % classes] = (
        0.02 + torch.rand(count) ** 3 * 0.97
    )
    return Predictions(
        boxes[:, None],
        scores.to(DEVICE),
        torch.randn(count, 1024).to(DEVICE),
        boxes,
        boxes.new_tensor([1000, 800]),
    )
