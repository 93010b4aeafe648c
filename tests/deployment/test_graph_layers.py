"""The parts of the graph that have forms of their own, each against the plain one."""

import copy
import io

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes
from PIL import Image
from support import photo
from torch import nn

from relation_rcnn.deployment.graph_layers import use_graph_layers
from relation_rcnn.deployment.operators import OPSET, Resize
from relation_rcnn.layers.crops import crop_pixels

pytestmark = pytest.mark.filterwarnings("ignore")  # the tracer's


def session_of(function, **example):
    module, file = nn.Module(), io.BytesIO()
    module.forward = function
    axes = {name: list(range(value.ndim)) for name, value in example.items() if value.ndim > 1}
    options = {"opset_version": OPSET, "autograd_inlining": False, "dynamo": False}
    inputs = tuple(example.values())
    torch.onnx.export(module, inputs, file, input_names=[*example], dynamic_axes=axes, **options)
    return onnxruntime.InferenceSession(file.getvalue())


def test_resizing_gives_pillows_pixels():
    example = torch.zeros(1, 9, 9, 3, dtype=torch.uint8)
    session = session_of(
        lambda *x: Resize.apply(*x), image=example, shape=torch.tensor([1, 5, 5, 3])
    )
    differences = []
    for *before, width, height in np.random.default_rng(0).integers(50, 900, (8, 4)).tolist():
        image = cv2.resize(photo(), before)
        (found,) = session.run(
            None, {"image": image[None], "shape": np.array([1, height, width, 3])}
        )
        expected = Image.fromarray(image).resize((width, height), Image.BILINEAR)
        differences.append(abs(found[0].astype(int) - np.asarray(expected)).ravel())
    differences = np.concatenate(differences)
    assert differences.max() <= 1 and differences.mean() < 0.02  # Pillow 13 rounds otherwise


@pytest.mark.parametrize("kind", ["ROIAlign", "ROIAlignV2"])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_pooling_by_windows_equals_roi_align(kind, sampling_ratio):
    """Some boxes are thin, some have no area, and some lie partly or wholly outside the image."""
    torch.manual_seed(0)
    maps = [torch.randn(1, 3, 320 // stride, 480 // stride) for stride in (4, 8, 16, 32)]
    near = torch.rand(80, 2) * 600 - 60
    sides = (torch.rand(80, 2) ** 2 * 400).round() * (torch.rand(80, 2) > 0.05)
    boxes = [Boxes(torch.cat([near, near + sides], dim=1))]
    stock = ROIPooler(7, [1 / 4, 1 / 8, 1 / 16, 1 / 32], sampling_ratio, kind)
    ours = copy.deepcopy(stock)
    use_graph_layers(ours)
    assert type(ours) is not ROIPooler
    torch.testing.assert_close(ours(maps, boxes), stock(maps, boxes), atol=1e-4, rtol=0)


def test_pixels_are_cropped_from_an_image_too_thin_to_halve():
    def crop(image, boxes):
        return crop_pixels(image, torch.tensor([90.0, 2]), boxes, 12)

    image = 255 * torch.rand(1, 3, 64, 90, generator=torch.manual_seed(0))
    boxes = torch.tensor([[10.0, 0, 40, 2]])
    session = session_of(crop, image=image, boxes=boxes)
    thin = image[:, :, :2].contiguous()
    (found,) = session.run(None, {"image": thin.numpy(), "boxes": boxes.numpy()})
    assert found.any()
    np.testing.assert_allclose(found, crop(thin, boxes), atol=1e-3)
