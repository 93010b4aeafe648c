"""Needs a GPU. `make gpu` runs these alone, then the speed benchmark."""

import json
import os
import traceback
from pathlib import Path

import pytest
import torch
from support import (
    CONFIGS,
    ROOT,
    SMALL_INPUT,
    assert_near,
    assert_same_detections,
    config,
    example,
    losses_of,
    photo,
    random_boxes,
    run,
    seeded_model,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from relation_rcnn import Detector
from relation_rcnn.layers import RelationModule
from relation_rcnn.speed import accelerate

TWO_GPUS = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")  # before conftest.py hides them
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_the_module_and_its_gradients_equal_the_cpus():
    torch.manual_seed(0)
    module, features, boxes = RelationModule(256), torch.randn(2601, 256), random_boxes(2601)
    torch.nn.init.normal_(module.value.weight, std=0.05)
    torch.nn.init.ones_(module.geometry.bias)
    results = []
    for device in ("cpu", "cuda"):  # so many objects take several tiles on either
        gathered = module.to(device)(features.to(device), boxes.to(device)) - features.to(device)
        weights = [layer.weight for layer in module.children()]
        results.append([gathered, *torch.autograd.grad(gathered.square().sum(), weights)])
    for expected, found in zip(*results):
        assert_near(found.cpu(), expected, 0.01)


@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
def test_detections_equal_the_cpus(detector, precision):
    on_gpu = Detector(opts=["MODEL.DEVICE", "cuda", "MODEL.PRECISION", precision])
    for output in on_gpu([photo("cat")] * 2):
        found, expected = output["instances"].to("cpu"), detector(photo("cat"))["instances"]
        tolerance = 0.01 if precision == "float32" else 0.1
        assert_same_detections(
            found[found.scores > 0.5], expected[expected.scores > 0.5], tolerance
        )


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_mixed_precision_training_learns(shapes, tmp_path, precision):
    flags = "--data", shapes, "--config-file", "relation_tiny.yaml", "--output", tmp_path
    assert run("train", *flags, "--epochs", 15, SMALL_INPUT | {"MODEL.PRECISION": precision}) == 0
    assert json.loads((tmp_path / "results.json").read_text())["bbox"]["AP"] > 30


@pytest.mark.parametrize("precision", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "name, modulated",
    [("deformable", False), ("deformable", True), ("faster_rcnn", False), ("fpn", False)],
)
def test_the_papers_detectors_take_a_step(name, modulated, precision):
    file = CONFIGS / f"paper/{name}_relation_learned_nms.yaml"
    settings = {"MODEL.DEVICE": "cuda", "MODEL.RESNETS.DEFORM_MODULATED": modulated}
    model = accelerate(seeded_model(config(settings, file)))
    with torch.autocast("cuda", precision):
        losses = losses_of(model, [example(), example(0)])
    sum(losses.values()).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("family, field", [("mask", "pred_masks"), ("keypoint", "pred_keypoints")])
def test_the_family_detects_in_half_precision(family, field):
    settings = {"MODEL.DEVICE": "cuda", "MODEL.PRECISION": "auto"}
    cfg = config(settings, CONFIGS / f"relation_{family}_fpn.yaml")
    found = Detector.from_model(cfg, seeded_model(cfg), list("abc"))(photo())["instances"]
    assert len(found) and found.get(field).dtype in (torch.bool, torch.float32)


class Uploads(TorchDispatchMode):
    """Notes each place in this package that copies a tensor from the host to the GPU."""

    def __init__(self):
        super().__init__()
        self.places = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        on_host = any(
            isinstance(a, torch.Tensor)
            and a.is_cpu
            and (a.dim() or operator is torch.ops.aten._to_copy.default)
            for a in tree_leaves(args)
        )
        if on_host and isinstance(result, torch.Tensor) and result.is_cuda:
            stack = reversed(traceback.extract_stack()[:-1])
            caller = next(frame for frame in stack if "torch" not in Path(frame.filename).parts)
            if Path(caller.filename).is_relative_to(ROOT / "relation_rcnn"):
                self.places.add(caller.name)
        return result


def test_only_the_image_is_copied_to_the_gpu():
    on_gpu = Detector(opts=["MODEL.DEVICE", "cuda"])
    model = accelerate(seeded_model(config({"MODEL.DEVICE": "cuda"})))
    with Uploads() as uploads:
        assert len(on_gpu(photo("cat"))["instances"])
        losses_of(model, [example(), example(0)])
    assert uploads.places == {"preprocess_image"}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_train(shapes, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", TWO_GPUS)
    flags = "--data", shapes, "--config-file", "relation_tiny.yaml", "--output", tmp_path
    assert run("train", *flags, "--num-gpus", 2, "--epochs", 15, SMALL_INPUT) == 0
    assert json.loads((tmp_path / "results.json").read_text())["bbox"]["AP"] > 30
