import copy
import random
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from detectron2.layers import Conv2d, get_norm
from support import assert_near
from torch import nn

from relation_rcnn.kernels import onednn
from relation_rcnn.speed import accelerate, winograd
from relation_rcnn.speed.packed_layers import FusedConv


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


def test_autocast_leaves_its_gradients_alone():
    torch.manual_seed(0)
    inputs = [torch.randn(size, requires_grad=True) for size in ((1, 4, 9, 9), (4, 4, 3, 3))]
    loss = winograd.convolve(*inputs, None).square().sum()
    expected = torch.autograd.grad(loss, inputs, retain_graph=True)
    with torch.autocast("cpu"):
        torch.testing.assert_close(torch.autograd.grad(loss, inputs), expected)


def test_a_second_derivative_is_refused():
    x = torch.randn(1, 4, 9, 9, requires_grad=True)
    loss = winograd.convolve(x, torch.randn(4, 4, 3, 3), None).sum()
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(loss, x, create_graph=True)


@pytest.fixture
def convolve(monkeypatch):
    """Counts the calls, as on an AVX2 CPU."""
    if not onednn.available():
        pytest.skip("needs an x86 CPU")
    torch.manual_seed(0)
    monkeypatch.setattr(onednn, "AVX512", False)
    monkeypatch.setattr(winograd, "convolve", Mock(wraps=winograd.convolve))
    return winograd.convolve


def wide(kind=Conv2d, **settings):
    sizes = {"in_channels": 256, "out_channels": 256, "kernel_size": 3, "padding": 1}
    return kind(**sizes | settings)


LARGE = 1, 256, 45, 47


@pytest.mark.parametrize("norm", ["", "FrozenBN", "BN", "GN"])
def test_wide_layers_take_it_with_any_norm(norm, convolve):
    conv, x = wide(norm=get_norm(norm, 256), activation=F.relu_), torch.randn(LARGE)
    assert_near(accelerate(copy.deepcopy(conv))(x), conv(x), 1e-5)
    assert convolve.call_count == 1


def test_pytorchs_own_and_fused_layers_take_it(convolve):
    conv, x = wide(nn.Conv2d).requires_grad_(False), torch.randn(LARGE)
    expected = conv(x)
    for fast in (accelerate(conv), FusedConv(conv, torch.float32)):
        assert_near(fast(x), expected, 1e-5)
    assert convolve.call_count == 2


@pytest.mark.parametrize(
    "settings, size",
    [
        ({"stride": 2}, LARGE),
        ({"padding": 0}, LARGE),
        ({"dilation": 2}, LARGE),
        ({"groups": 2}, LARGE),
        ({"kernel_size": 1}, LARGE),
        ({"kind": nn.Conv2d, "padding_mode": "reflect"}, LARGE),
        ({"out_channels": 16}, LARGE),
        ({}, (1, 256, 9, 9)),
        ({}, (0, 256, 45, 47)),
        ({}, LARGE[1:]),
    ],
)
def test_other_layers_and_inputs_do_not(settings, size, convolve):
    conv, x = wide(**settings), torch.randn(size)
    torch.testing.assert_close(conv(x), accelerate(conv)(x), atol=1e-4, rtol=1e-4)
    assert not convolve.called


def test_nor_does_autocast_or_a_trace(convolve):
    conv, x = accelerate(wide()), torch.randn(LARGE)
    with torch.autocast("cpu"):
        assert conv(x).dtype == torch.bfloat16
    torch.jit.trace(conv, x, check_trace=False)
    assert not convolve.called


@pytest.mark.parametrize("intel", [False, True])
def test_with_avx512_only_an_intel_cpu_takes_it(intel, convolve, monkeypatch):
    monkeypatch.setattr(onednn, "AVX512", True)
    monkeypatch.setattr(onednn, "is_intel", lambda: intel)
    conv, x = wide(), torch.randn(LARGE)
    assert_near(accelerate(copy.deepcopy(conv))(x), conv(x), 1e-5)
    assert convolve.called == intel
