import random

import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d
from support import assert_near

from relation_rcnn.engine.speed import accelerate
from relation_rcnn.layers import onednn, winograd


@pytest.mark.parametrize("seed", range(40))
def test_it_is_a_convolution_with_its_gradients_at_any_size(seed, monkeypatch):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    monkeypatch.setattr(winograd, "BAND", choose([1, 7, 30, 256]))
    sides = [1, 2, 3, 4, 5, 8, 14, 23, 41]
    x = torch.randn(choose([1, 2, 5]), choose([1, 6]), choose(sides), choose(sides))
    x = x.contiguous(memory_format=choose([torch.channels_last, torch.contiguous_format]))
    weight = torch.randn(choose([1, 3, 9]), x.shape[1], 3, 3)
    bias = choose([None, torch.randn(len(weight))])
    inputs = [t.requires_grad_() for t in (x, weight, bias) if t is not None]
    found, expected = winograd.convolve(x, weight, bias), F.conv2d(x, weight, bias, padding=1)
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)
    direction = torch.randn_like(expected)
    gradients = (torch.autograd.grad(y.relu_(), inputs, direction) for y in (found, expected))
    for pair in zip(*gradients):
        assert_near(*pair, 1e-4)


@pytest.mark.skipif(not onednn.AVAILABLE, reason="needs an x86 CPU")
@pytest.mark.parametrize(
    "settings, used",
    [
        ({}, True),
        ({"stride": 2}, False),
        ({"padding": 0}, False),
        ({"dilation": 2}, False),
        ({"groups": 2}, False),
        ({"kernel_size": 1}, False),
    ],
)
def test_only_wide_plain_layers_take_it(settings, used, monkeypatch):
    monkeypatch.setattr(onednn, "AVX512", False)
    torch.manual_seed(0)
    conv = Conv2d(256, 256, **{"kernel_size": 3, "padding": 1} | settings)
    x = torch.randn(1, 256, 45, 47)
    expected, found = conv(x), accelerate(conv)(x)
    assert (found.grad_fn.name() == "_ConvolutionBackward") == used
    assert_near(found, expected, 1e-5)
