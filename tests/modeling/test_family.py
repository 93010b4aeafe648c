"""Masks, keypoints, cascades, test-time augmentation, LazyConfig and torchvision's weights."""

import json
import os
import subprocess
import sys

import pytest
import torch
from detectron2.data.datasets.builtin_meta import COCO_CATEGORIES
from detectron2.modeling import GeneralizedRCNNWithTTA
from support import (
    CONFIGS,
    ROOT,
    SMALL_INPUT,
    STOCK,
    assert_same_detections,
    config,
    photo,
    results_in,
    run,
    seeded_model,
    words,
    write_shapes,
)
from torchvision.models.detection import fasterrcnn_resnet50_fpn

from relation_rcnn import Detector
from relation_rcnn.checkpoints.format import write_checkpoint
from relation_rcnn.layers.predictions import Detections
from relation_rcnn.modeling.roi_heads import to_instances

SMALL_HEADS = {
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 16,
    "MODEL.ROI_MASK_HEAD.NUM_CONV": 1,
    "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (32, 32),
    "SOLVER.BASE_LR": 0.001,
    "TEST.DETECTIONS_PER_IMAGE": 10,
}
CASCADE = {"MODEL.ROI_HEADS.NAME": "RelationCascadeROIHeads"}


@pytest.mark.parametrize(
    "flags, task, field",
    [
        (["--masks"], "segm", "segmentation"),
        ([{"MODEL.KEYPOINT_ON": True}], "keypoints", "keypoints"),
        (["--masks", CASCADE], "segm", "segmentation"),
    ],
    ids=["mask", "keypoint", "cascade"],
)
def test_train_evaluate_predict(outlined_shapes, tmp_path, flags, task, field):
    data = "--data", outlined_shapes, "--output", tmp_path, "--epochs", 15
    assert run("train", *data, *flags, SMALL_INPUT | SMALL_HEADS) == 0
    assert results_in(tmp_path)[task]["AP50"] > 50
    flags = "--weights", tmp_path / "model_final.pth", "--output", tmp_path / "drawn"
    assert (
        run("predict", outlined_shapes / "val/val0.png", *flags, "--confidence-threshold", 0) == 0
    )
    assert json.loads((tmp_path / "drawn/detections.json").read_text())[0][field]


AUGMENTED = {"TEST.AUG.ENABLED": True, "TEST.AUG.MIN_SIZES": (96, 128)}


def test_augmentation_with_nms_equals_detectron2s():
    shared = AUGMENTED | {"MODEL.MASK_ON": True, "TEST.DETECTIONS_PER_IMAGE": 10}
    stock = seeded_model(config(shared | STOCK))
    cfg = config(shared | STOCK | {"MODEL.ROI_HEADS.NAME": "RelationROIHeads"})
    ours = seeded_model(cfg)
    ours.load_state_dict(stock.state_dict())
    detector = Detector.from_model(cfg, ours, list("abc"))
    with torch.no_grad():
        (expected,) = GeneralizedRCNNWithTTA(cfg, stock, batch_size=1)(
            [detector.backend.prepare(photo())]
        )
    found = detector(photo())["instances"]
    assert_same_detections(found, expected["instances"])
    assert (found.pred_masks != expected["instances"].pred_masks).float().mean() < 1e-3


@pytest.mark.parametrize("name", ["SoftNMS", "LearnedNMS"])
def test_augmented_views_merge_into_one_detection(name):
    settings = AUGMENTED | {"TEST.AUG.MIN_SIZES": (256, 320), "MODEL.POSTPROCESSOR.NAME": name}
    found = Detector(opts=words(settings))(photo("cat"))["instances"]
    assert found.pred_classes[found.scores > 0.5].tolist() == [2]


def test_augmentation_takes_a_very_thin_image():
    settings = AUGMENTED | {"TEST.AUG.MAX_SIZE": 256}
    found = Detector(opts=words(settings))(photo()[:1].repeat(4, axis=1))["instances"]
    assert found.image_size == (1, 2048)


def as_coco_2017(shapes, root):
    """The dataset where Detectron2 looks for COCO, with COCO's 80 categories."""
    (root / "coco/annotations").mkdir(parents=True)
    things = [{"id": c["id"], "name": c["name"]} for c in COCO_CATEGORIES if c["isthing"]]
    for split in ("train", "val"):
        content = json.loads((shapes / split / "_annotations.coco.json").read_text())
        file = root / f"coco/annotations/instances_{split}2017.json"
        file.write_text(json.dumps(content | {"categories": things}))
        (root / f"coco/{split}2017").symlink_to(shapes / split)
    return root


def test_the_lazy_config_trains_and_evaluates(tmp_path):
    data = as_coco_2017(write_shapes(tmp_path / "shapes", (2, 1)), tmp_path)
    resize = "dataloader.{}.mapper.augmentations.0.short_edge_length=32"
    overrides = [resize.format("train"), resize.format("test"), "train.init_checkpoint=''"]
    overrides += [
        "train.max_iter=4",
        "train.log_period=1",
        "dataloader.train.total_batch_size=2",
        f"train.output_dir={tmp_path}",
        "model.pixel_std=[999,999,999]",
    ]
    overrides += ["model.proposal_generator.post_nms_topk=[5,5]", "dataloader.train.num_workers=0"]
    overrides += ["dataloader.evaluator.use_fast_impl=False"]
    command = [
        sys.executable,
        ROOT / "train_net.py",
        "--config-file",
        CONFIGS / "relation_fpn_lazy.py",
    ]
    environment = os.environ | {"DETECTRON2_DATASETS": str(data)}
    subprocess.run(command + overrides, env=environment, check=True, stdout=subprocess.DEVNULL)
    lines = [json.loads(line) for line in (tmp_path / "metrics.json").read_text().splitlines()]
    losses = [line["loss_cls"] for line in lines if "loss_duplicates" in line]
    assert losses[-1] < losses[0] and "bbox/AP" in lines[-1]
    assert len(Detector(tmp_path / "model_final.pth").class_names) == 80  # as relation_fpn.yaml


@pytest.mark.parametrize("name, size", [("cat", 160), ("astronaut", 224)])
def test_torchvision_weights_give_torchvisions_detections(tmp_path, name, size):
    torch.manual_seed(0)
    options = {"min_size": size, "rpn_post_nms_top_n_test": 60, "box_detections_per_img": 30}
    model = fasterrcnn_resnet50_fpn(
        weights=None, weights_backbone=None, num_classes=3, **options
    ).eval()
    for key, value in model.state_dict().items():
        if key.endswith("bn3.weight"):
            value.fill_(0.2)
        elif key.endswith(("running_mean", "cls_score.bias", "cls_score.weight", "logits.weight")):
            value.normal_(std=0.1)
    torch.save(model.state_dict(), tmp_path / "torchvision.pth")
    image = photo(name)
    with torch.no_grad():
        (out,) = model([torch.from_numpy(image[:, :, ::-1].copy()).permute(2, 0, 1) / 255])
    expected = Detections(out["boxes"], out["scores"], out["labels"] - 1, out["labels"])
    settings = {
        "MODEL.POSTPROCESSOR.NAME": "NMS",
        "MODEL.PRECISION": "float32",
        "MODEL.DEVICE": "cpu",
        "INPUT.MIN_SIZE_TEST": size,
        "MODEL.RPN.POST_NMS_TOPK_TEST": 60,
        "TEST.DETECTIONS_PER_IMAGE": 30,
    }
    found = Detector(tmp_path / "torchvision.pth", opts=words(settings))(image)["instances"]
    assert_same_detections(found, to_instances(expected, image.shape[:2]))


def test_keypoints_keep_their_digits_in_half_precision():
    cfg = config({"MODEL.PRECISION": "bfloat16"}, CONFIGS / "relation_keypoint_fpn.yaml")
    found = Detector.from_model(cfg, seeded_model(cfg), list("abc"))(photo())["instances"]
    assert not torch.equal(found.pred_keypoints, found.pred_keypoints.bfloat16().float())
    assert found.pred_keypoints.dtype == torch.float32


def test_a_mask_model_is_scored_on_boxes_where_the_labels_have_no_masks(shapes, tmp_path):
    cfg = config({"MODEL.MASK_ON": True, "MODEL.ROI_HEADS.NUM_CLASSES": 2})
    write_checkpoint(tmp_path / "m.pth", seeded_model(cfg).state_dict(), cfg, ["disc", "square"])
    assert run("eval", "--data", shapes, "--weights", tmp_path / "m.pth", "--output", tmp_path) == 0
    assert results_in(tmp_path).keys() & {"bbox", "segm"} == {"bbox"}
