"""Small models, images and datasets for the tests."""

import json
import pickle
from pathlib import Path

import cv2
import numpy as np
import torch
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

from relation_rcnn.checkpoints.settings import default_config
from relation_rcnn.cli import main

ROOT = Path(__file__).parent.parent
CONFIGS = ROOT / "configs"
PHOTOS = ROOT / "demo" / "images"
FPN, TINY = str(CONFIGS / "relation_fpn.yaml"), str(CONFIGS / "relation_tiny.yaml")

# Shrinks any R50-FPN config to something that steps in a few hundredths of a second.
NARROW = {
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "MODEL.FPN.OUT_CHANNELS": 16,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (8,),
    "MODEL.RELATION.NUM_RELATIONS": 4,
    "MODEL.RELATION.KEY_DIM": 8,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 40,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 40,
    "MODEL.RPN.PRE_NMS_TOPK_TRAIN": 50,
    "MODEL.RPN.PRE_NMS_TOPK_TEST": 50,
    "MODEL.PIXEL_STD": [57.0, 57.0, 57.0],
    "MODEL.PRECISION": "float32",
    "MODEL.DEVICE": "cpu",
    "INPUT.MIN_SIZE_TRAIN": (96,),
    "INPUT.MIN_SIZE_TEST": 96,
    "DATALOADER.NUM_WORKERS": 0,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.BASE_LR": 1e-4,
}
STOCK = {
    "MODEL.ROI_HEADS.FILTER_PROPOSALS": False,
    "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
    "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
    "MODEL.REFINER.ENABLED": False,
    "MODEL.POSTPROCESSOR.NAME": "NMS",
}
SMALL_INPUT = {
    "INPUT.MIN_SIZE_TRAIN": (96, 96),
    "INPUT.TRAIN_WINDOW": 96,
    "INPUT.MIN_SIZE_TEST": 96,
    "MODEL.RPN.POST_NMS_TOPK_TRAIN": 32,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 32,
}


def words(settings):
    return [str(word) for pair in settings.items() for word in pair]


def run(*args):
    """Run `relation-rcnn`; dictionaries among the arguments are config overrides."""
    return main([w for arg in args for w in (words(arg) if isinstance(arg, dict) else [str(arg)])])


def config(settings=None, file=FPN, narrow=True):
    cfg = default_config()
    cfg.merge_from_file(str(file))
    cfg.MODEL.WEIGHTS, cfg.MODEL.DEVICE, cfg.MODEL.TIMM.PRETRAINED = "", "cpu", False
    settings = (NARROW if narrow else {}) | {"MODEL.ROI_HEADS.NUM_CLASSES": 3} | (settings or {})
    cfg.merge_from_list([word for pair in settings.items() for word in pair])
    return cfg


def seeded_model(cfg, seed=0):
    """A random model whose activations stay moderate and whose scores are spread out."""
    torch.manual_seed(seed)
    model = build_model(cfg).eval()
    with torch.no_grad():
        for name, value in model.state_dict().items():
            if name.endswith("conv3.norm.weight"):
                value.fill_(0.2)
            elif name.endswith("cls_score.weight"):
                value.normal_(std=0.5)
            elif name.endswith(("bbox_pred.weight", "objectness_logits.weight")):
                value.normal_(std=0.1)
            elif name.endswith("value.weight") and "box_head" in name:
                value.normal_(std=0.05)
    return model


def save_as_zoo(model, path):
    weights = {key: value.numpy() for key, value in model.state_dict().items()}
    path.write_bytes(pickle.dumps({"model": weights, "__author__": "Detectron2 Model Zoo"}, 2))
    return str(path)


def results_in(folder):
    return json.loads((folder / "results.json").read_text())


def photo(name="astronaut"):
    return cv2.imread(str(PHOTOS / f"{name}.jpg"))


def random_boxes(count, seed=0, side=100.0):
    values = torch.rand(count, 4, generator=torch.Generator().manual_seed(seed)) * side / 2
    return torch.cat([values[:, :2], values[:, :2] + values[:, 2:] + 2], dim=1)


def example(objects=3, seed=0, size=(96, 128)):
    image = torch.rand(3, *size, generator=torch.Generator().manual_seed(seed)) * 255
    boxes, classes = Boxes(random_boxes(objects, seed, 90)), torch.arange(objects) % 3
    return {"image": image, "instances": Instances(size, gt_boxes=boxes, gt_classes=classes)}


def losses_of(module, *args):
    with EventStorage():
        return module.train()(*args)


def assert_near(found, expected, tolerance):
    """By relative norm, which no small tensor passes by being small."""
    assert (found - expected).norm() < tolerance * expected.norm()


def assert_same_detections(a, b, tolerance=1e-3):
    assert len(a) == len(b) > 0
    a, b = a.to("cpu"), b.to("cpu")
    close = torch.cdist(a.pred_boxes.tensor, b.pred_boxes.tensor, p=float("inf")) < 100 * tolerance
    close &= (a.scores[:, None] - b.scores).abs() < tolerance
    close &= a.pred_classes[:, None] == b.pred_classes
    assert close.any(dim=0).all() and close.any(dim=1).all()


def outline(x, y, side, *, square):
    """A shape's polygon, and 17 keypoints on a circle in it, as COCO JSON gives them."""
    angles = np.linspace(0, 2 * np.pi, 17, endpoint=False)
    ring = (x, y) + side / 2 * (1 + np.stack([np.cos(angles), np.sin(angles)], axis=1))
    corners = [x, y, x + side, y, x + side, y + side, x, y + side]
    points = np.hstack([(ring + ring.mean(axis=0)) / 2, np.full((17, 1), 2)])
    polygon = corners if square else ring.ravel().tolist()
    return {"segmentation": [polygon], "keypoints": points.ravel().tolist()}


def write_shapes(
    root, counts=(8, 4), classes=("disc", "square"), seed=0, first_id=1, outlines=False
):
    """A COCO JSON dataset of discs and squares on noise; with `outlines`, masks and keypoints."""
    rng = np.random.default_rng(seed)
    for split, count in zip(("train", "val"), counts):
        (root / split).mkdir(parents=True)
        images, boxes = [], []
        for index in range(count):
            image = rng.integers(0, 60, (96, 96, 3), dtype=np.uint8)
            for kind in range(len(classes)):
                side, x, y = int(rng.integers(24, 40)), 48 * (kind % 2) + 4, int(rng.integers(50))
                if kind % 2:
                    cv2.rectangle(image, (x, y), (x + side, y + side), (40, 220, 40), -1)
                else:
                    cv2.circle(image, (x + side // 2, y + side // 2), side // 2, (40, 40, 220), -1)
                box = {"bbox": [x, y, side, side], "area": side**2, "iscrowd": 0}
                ids = {"id": len(boxes) + 1, "image_id": index, "category_id": kind + first_id}
                boxes.append(box | ids | (outline(x, y, side, square=kind % 2) if outlines else {}))
            cv2.imwrite(str(root / split / f"{split}{index}.png"), image)
            images.append(
                {"id": index, "file_name": f"{split}{index}.png", "width": 96, "height": 96}
            )
        categories = [{"id": i, "name": name} for i, name in enumerate(classes, first_id)]
        content = {"info": {}, "images": images, "annotations": boxes, "categories": categories}
        (root / split / "_annotations.coco.json").write_text(json.dumps(content))
    return root
