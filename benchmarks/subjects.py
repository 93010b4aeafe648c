"""The models and inputs that the speed benchmarks time."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torch import Tensor

from relation_rcnn.checkpoints.format import COCO_CLASSES, write_checkpoint
from relation_rcnn.checkpoints.merging import as_opts
from relation_rcnn.checkpoints.settings import Settings
from relation_rcnn.inference.torch_backend import TorchBackend
from relation_rcnn.layers.predictions import Predictions
from relation_rcnn.modeling.roi_heads import predict_boxes
from relation_rcnn.paths import FPN

from .timing import DEVICE

STOCK: dict[str, Any] = {
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "MODEL.REFINER.ENABLED": False,
    "MODEL.POSTPROCESSOR.NAME": "NMS",
}


def config(file: str, weights: str | None, settings: dict[str, Any]) -> CfgNode:
    return Settings.for_weights(file, weights, as_opts(settings)).cfg


def stand_in_r50(image: np.ndarray, path: Path) -> str:
    """Seeded R50-FPN weights that leave 1,000 candidates on `image`: learned NMS's full budget."""
    cfg = config(FPN, None, {"MODEL.WEIGHTS": ""})
    torch.manual_seed(0)
    model = build_model(cfg)
    weights = model.state_dict()
    weights["backbone.bottom_up.stem.conv1.norm.weight"].fill_(0.02)
    for name, value in weights.items():
        if name.endswith("conv3.norm.weight"):
            value.fill_(0.2)
        elif "box_head" in name and name.endswith("value.weight"):
            value.normal_(std=0.01)  # a module that is still the identity would be skipped
    weights["roi_heads.box_predictor.cls_score.weight"].normal_(std=0.1)
    weights = {name: value.clone() for name, value in weights.items()}
    backend = TorchBackend(cfg, model)
    with backend.context():
        scores = predict_boxes(model, backend.prepare(image)).scores
    odds = scores / (1 - scores.sum(dim=1, keepdim=True)).clamp(min=1e-30)
    shifts = torch.linspace(0, 40, 400)
    for shift in shifts:  # raise the background's logit until that many are left
        if (odds / (shift.exp() + odds.sum(dim=1, keepdim=True)) > 0.01).sum() <= 1100:
            break
    weights["roi_heads.box_predictor.cls_score.bias"][-1] = shift
    write_checkpoint(path, weights, cfg, COCO_CLASSES)
    return str(path)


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
