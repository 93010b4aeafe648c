"""Every fast path equals the plain one."""

import copy
import pickle

import cv2
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes, Keypoints, PolygonMasks
from support import (
    CONFIGS,
    STOCK,
    TINY,
    assert_near,
    assert_same_detections,
    config,
    example,
    losses_of,
    photo,
    random_boxes,
    seeded_model,
)

from relation_rcnn import Detector
from relation_rcnn.kernels import onednn
from relation_rcnn.kernels.products import Linear
from relation_rcnn.speed import accelerate, proposals
from relation_rcnn.speed.convnext import FusedConvNeXtBlock
from relation_rcnn.speed.fusion import FusedBottleneck

C4 = {
    "MODEL.BACKBONE.NAME": "build_resnet_backbone",
    "MODEL.RESNETS.OUT_FEATURES": ["res4"],
    "MODEL.RPN.IN_FEATURES": ["res4"],
    "MODEL.ANCHOR_GENERATOR.SIZES": [[32, 64]],
    "MODEL.ROI_HEADS.NAME": "Res5ROIHeads",
    "MODEL.ROI_HEADS.IN_FEATURES": ["res4"],
}


@pytest.mark.parametrize("kind", ["ROIAlign", "ROIAlignV2"])
@pytest.mark.parametrize("sampling_ratio", [0, 1, 2])
def test_pooler(kind, sampling_ratio):
    stock = ROIPooler(7, (1 / 4, 1 / 8, 1 / 16), sampling_ratio, kind, canonical_box_size=64)
    torch.manual_seed(sampling_ratio)
    maps = [torch.randn(2, 5, 96 // s, 160 // s, requires_grad=True) for s in (4, 8, 16)]
    odd = torch.tensor([[3.0, 3, 3, 3], [-40, -40, 300, 200], [0, 50, 160, 51], [200, 9, 220, 30]])
    boxes = [Boxes(torch.cat([random_boxes(60, sampling_ratio, 170) - 9, odd])), Boxes(odd)]
    outputs = stock(maps, boxes), accelerate(copy.deepcopy(stock))(maps, boxes)
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    gradients = (torch.autograd.grad(output.square().sum(), maps) for output in outputs)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_pooler_in_bfloat16():
    stock, boxes = ROIPooler(7, [1 / 4], 0, "ROIAlignV2"), [Boxes(random_boxes(60))]
    maps = torch.randn(1, 8, 25, 25, generator=torch.Generator().manual_seed(0))
    found = accelerate(copy.deepcopy(stock))([maps.bfloat16()], boxes)
    assert_near(found, stock([maps], boxes), 0.01)


def test_linear(kernels):
    layer, x = Linear(512, 256), torch.randn(2, 100, 512)
    torch.testing.assert_close(
        layer(x), F.linear(x, layer.weight, layer.bias), atol=1e-4, rtol=1e-4
    )


def with_real_statistics(model):
    for name, value in model.state_dict().items():
        if name.endswith(("running_mean", "norm.bias")):
            value.normal_(std=0.1)
        elif name.endswith("running_var"):
            value.uniform_(0.5, 2)
    return model


def test_training_gives_the_same_losses_gradients_and_state(kernels):
    plain = with_real_statistics(seeded_model(config()))
    fast = accelerate(copy.deepcopy(plain))
    results = []
    for model in (plain, fast):
        torch.manual_seed(0)
        results.append(losses_of(model, [example(), example(seed=1)]))
        sum(results[-1].values()).backward()
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
    gradients = (
        torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        for model in (fast, plain)
    )
    assert_near(*gradients, 0.01)
    torch.testing.assert_close(plain.state_dict(), fast.state_dict())


@pytest.mark.parametrize("name, loss", [("mask", "loss_mask"), ("keypoint", "loss_keypoint")])
def test_masks_and_keypoints_give_the_same_losses(name, loss, kernels):
    plain = seeded_model(config({}, CONFIGS / f"relation_{name}_fpn.yaml"))
    item = example()
    boxes = item["instances"].gt_boxes.tensor
    item["instances"].gt_masks = PolygonMasks([[box[[0, 1, 2, 1, 2, 3]].numpy()] for box in boxes])
    centres = F.pad(item["instances"].gt_boxes.get_centers(), (0, 1), value=2)
    item["instances"].gt_keypoints = Keypoints(centres[:, None].repeat(1, 17, 1))
    results = []
    for model in (plain, accelerate(copy.deepcopy(plain))):
        torch.manual_seed(0)
        results.append(losses_of(model, [item])[loss])
    assert_near(*results, 1e-3)


@pytest.mark.parametrize(
    "name, settings",
    [
        ("fpn", {}),
        ("fpn", STOCK),
        ("fpn", {"MODEL.ROI_BOX_HEAD.NUM_CONV": 1, "MODEL.ROI_BOX_HEAD.CONV_DIM": 8}),
        ("fpn", {"MODEL.FPN.NORM": "GN", "MODEL.FPN.OUT_CHANNELS": 32}),
        ("fpn", STOCK | C4),
        ("cascade_fpn", {}),
    ],
)
def test_inference_gives_the_same_detections(name, settings, kernels):
    cfg = config(settings, CONFIGS / f"relation_{name}.yaml")
    plain = with_real_statistics(seeded_model(cfg))
    fast = Detector.from_model(cfg, copy.deepcopy(plain), list("abc"))
    with torch.no_grad():
        expected = plain([fast.backend.prepare(photo())])[0]["instances"]
    assert_same_detections(fast(photo())["instances"], expected)


@pytest.mark.parametrize("precision, tolerance", [("float32", 1e-4), ("bfloat16", 0.05)])
@pytest.mark.parametrize(
    "name", ["convnext_atto", "convnextv2_atto", "test_convnext", "mobilenetv3_small_050"]
)
def test_timm_backbones_give_the_same_maps_at_each_size(name, precision, tolerance, kernels):
    settings = {"MODEL.TIMM.NAME": name, "MODEL.PRECISION": precision}
    cfg = config(settings, TINY, narrow=False)
    plain = seeded_model(cfg).requires_grad_(False)
    for key, value in plain.backbone.named_parameters():
        if value.dim() == 1:
            value.uniform_(*((-0.1, 0.1) if key.endswith("bias") else (0.5, 1.0)))
    fast = Detector.from_model(cfg, copy.deepcopy(plain), list("abc")).backend
    for sizes in ([(70, 90)], [(130, 64), (33, 100)], [(70, 90)]):
        batch = [example(size=size) for size in sizes]
        with fast.context():
            found = fast.model.backbone(fast.model.preprocess_image(batch).tensor)
        for key, expected in plain.backbone(plain.preprocess_image(batch).tensor).items():
            assert_near(found[key], expected, tolerance)


@pytest.mark.parametrize("size", [(90, 61), (500, 375), (416, 416), (3001, 1999), (1400, 30)])
@pytest.mark.parametrize("precision, most", [("float32", 0), ("bfloat16", 1)])
def test_images_are_resized_as_detectron2_does(size, precision, most):
    detector = Detector(opts=["MODEL.PRECISION", precision])
    image = cv2.resize(photo(), size)
    expected = ResizeShortestEdge([416, 416], 704).get_transform(image).apply_image(image)
    image.flags.writeable = False
    found = detector.backend.prepare(image)["image"].permute(1, 2, 0).numpy()
    difference = np.abs(found[:, :, ::-1].astype(int) - expected)
    assert difference.max() <= most and difference.mean() < 0.01


def test_detections_can_be_changed_in_place(detector):
    found = detector(photo())["instances"]
    widths, scores = found.pred_boxes.tensor[:, 2].clone(), found.scores.clone()
    found.pred_boxes.scale(2, 2)
    found.scores /= 2
    torch.testing.assert_close(found.pred_boxes.tensor[:, 2], 2 * widths)
    torch.testing.assert_close(found.scores, scores / 2)


def test_the_blocks_of_both_packaged_backbones_are_fused(detector):
    resnet = Detector.from_model(config(), seeded_model(config()), list("abc"))
    for model, block, count in (detector, FusedConvNeXtBlock, 12), (resnet, FusedBottleneck, 16):
        assert sum(isinstance(m, block) for m in model.backend.model.modules()) == count


def test_a_used_detector_can_be_copied_and_pickled(detector):
    expected = detector(photo())["instances"]
    for twin in (copy.deepcopy(detector), pickle.loads(pickle.dumps(detector))):
        assert_same_detections(twin(photo())["instances"], expected)


def test_many_image_sizes_leave_the_detections_as_they_were(monkeypatch):
    monkeypatch.setattr(onednn, "KEPT_SIZES", 2)
    monkeypatch.setattr(proposals, "KEPT_SIZES", 2)
    cfg = config()
    detector = Detector.from_model(cfg, seeded_model(cfg), list("abc"))
    images = [cv2.resize(photo(), (width, 96)) for width in (96, 128, 160, 192)]
    first = detector(images)
    for found, expected in zip(detector(images[::-1]), first[::-1]):
        assert_same_detections(found["instances"], expected["instances"])


def test_rotated_boxes_stay_rotated():
    pytest.importorskip("detectron2._C")
    rotated = {
        "MODEL.PROPOSAL_GENERATOR.NAME": "RRPN",
        "MODEL.ANCHOR_GENERATOR.NAME": "RotatedAnchorGenerator",
        "MODEL.RPN.BBOX_REG_WEIGHTS": (1, 1, 1, 1, 1),
        "MODEL.ROI_HEADS.NAME": "RROIHeads",
        "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "ROIAlignRotated",
        "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS": (10, 10, 5, 5, 1),
    }
    cfg = config(STOCK | rotated)
    plain = seeded_model(cfg).requires_grad_(False)
    fast = Detector.from_model(cfg, copy.deepcopy(plain), list("abc"))
    expected = plain([fast.backend.prepare(photo())])[0]["instances"]
    assert_same_detections(fast(photo())["instances"], expected)


def test_bfloat16_finds_what_float32_does(detector):
    half = Detector(opts=["MODEL.PRECISION", "bfloat16", "MODEL.DEVICE", "cpu"])
    results = [d(photo("cat"))["instances"] for d in (detector, half)]
    assert_same_detections(*(found[found.scores > 0.5] for found in results), tolerance=0.1)
