"""Reading the state dict of torchvision's `fasterrcnn_resnet50_fpn` as a Detectron2 model."""

import re
from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

ANCHORS = "TorchvisionAnchorGenerator"
# Where that network differs from Detectron2's R50-FPN.
SETTINGS: dict[str, Any] = {
    "INPUT.FORMAT": "RGB",
    "INPUT.RESIZE": "torchvision",
    "MODEL.PIXEL_MEAN": [123.675, 116.28, 103.53],
    "MODEL.PIXEL_STD": [58.395, 57.12, 57.375],
    "MODEL.RESNETS.STRIDE_IN_1X1": False,
    "MODEL.ANCHOR_GENERATOR.NAME": ANCHORS,
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlign",
    "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 2,
}

# "(\.0)?" covers files from before torchvision wrapped those convolutions.
_RENAMES: list[tuple[str, Any]] = [
    (r"^backbone\.body\.(conv1|bn1)", r"backbone.bottom_up.stem.\1"),
    (r"^backbone\.body\.layer(\d)", lambda m: f"backbone.bottom_up.res{int(m[1]) + 1}"),
    (r"\.bn(\d)\.", r".conv\1.norm."),
    (r"\.downsample\.0\.", ".shortcut."),
    (r"\.downsample\.1\.", ".shortcut.norm."),
    (r"fpn\.inner_blocks\.(\d)(\.0)?", lambda m: f"fpn_lateral{int(m[1]) + 2}"),
    (r"fpn\.layer_blocks\.(\d)(\.0)?", lambda m: f"fpn_output{int(m[1]) + 2}"),
    (r"^rpn\.head\.conv(\.0\.0)?", "proposal_generator.rpn_head.conv"),
    (r"^rpn\.head\.cls_logits", "proposal_generator.rpn_head.objectness_logits"),
    (r"^rpn\.head\.bbox_pred", "proposal_generator.rpn_head.anchor_deltas"),
    (r"box_head\.fc6", "box_head.fc1"),
    (r"box_head\.fc7", "box_head.fc2"),
]


def is_torchvision(weights: dict[str, Tensor]) -> bool:
    return {"backbone.body.conv1.weight", "roi_heads.box_head.fc6.weight"} <= weights.keys()


def convert(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    converted = {}
    for key, value in weights.items():
        if key.endswith("num_batches_tracked"):
            continue
        if "box_predictor.cls_score" in key:  # the background moves from first to last
            value = torch.roll(value, -1, dims=0)
        elif "box_predictor.bbox_pred" in key:  # and has no box
            value = value[4:]
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        converted[key] = value
    return converted


def coco_names(num_classes: int | None) -> list[str] | None:
    """The published weights have a class for each of COCO's 90 ids, used or not."""
    names = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"][1:]
    if num_classes != len(names):
        return None
    return [f"unused {i}" if name == "N/A" else name for i, name in enumerate(names, 1)]
