"""Where a private operator is missing or has changed, the plain path gives the same result."""

from types import SimpleNamespace

import pytest
import torch
from support import assert_same_detections, photo

from relation_rcnn import Detector
from relation_rcnn.kernels import clamp, onednn

USED = (
    "_convolution_pointwise_",
    "_reorder_convolution_weight",
    "_get_mkldnn_serialized_md",
    "_is_mkldnn_bf16_supported",
)
CHANGES = {
    "missing": {},
    "other arguments": {"_convolution_pointwise": lambda x: x},
    "another result": {"_convolution_pointwise": lambda x, *rest: torch.zeros_like(x)},
}


@pytest.mark.parametrize("change", CHANGES)
def test_detections_do_not_need_onednns_operators(detector, monkeypatch, request, change):
    expected = detector(photo("cat"))["instances"]
    others = {name: getattr(onednn.OPERATORS, name, None) for name in USED}
    monkeypatch.setattr(onednn, "OPERATORS", SimpleNamespace(**others, **CHANGES[change]))
    onednn.available.cache_clear()
    request.addfinalizer(onednn.available.cache_clear)
    plain = Detector(opts=["MODEL.PRECISION", "float32", "MODEL.DEVICE", "cpu"])
    assert_same_detections(plain(photo("cat"))["instances"], expected)
    assert not onednn.available()


def test_the_clamps_gradient_needs_no_kernel(monkeypatch):
    values = torch.randn(5, 7, generator=torch.manual_seed(0), requires_grad=True)
    gradient = torch.randn(7, 5).T
    (expected,) = torch.autograd.grad(values.clamp(min=0.1), values, gradient)
    assert torch.equal(clamp.clamp_gradient(gradient, values.detach(), 0.1), expected)
    monkeypatch.setattr(clamp, "_KERNEL", None)
    assert torch.equal(clamp.clamp_gradient(gradient, values.detach(), 0.1), expected)
