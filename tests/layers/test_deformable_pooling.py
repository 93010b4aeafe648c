import pytest
import torch
from torchvision.ops import roi_align

from relation_rcnn.layers.deformable_pooling import deformable_roi_align


def inputs(seed, count, side):
    """A map, boxes that reach past its edges, and offsets, in float64."""
    torch.manual_seed(seed)
    starts, sizes = 14 * torch.rand(count, 2) - 3, 8 * torch.rand(count, 2)
    boxes = torch.cat([starts, starts + sizes], dim=1)
    offsets = 0.2 * torch.randn(count, 2, side, side)
    return torch.randn(1, 2, 7, 10).double(), boxes.double(), offsets.double()


@pytest.mark.parametrize("samples", [1, 2, 4])
def test_zero_offsets_give_plain_pooling(samples):
    features, boxes, offsets = inputs(samples, 200, 7)
    plain = roi_align(features, [boxes], 7, sampling_ratio=samples, aligned=True)
    torch.testing.assert_close(deformable_roi_align(features, boxes, 0 * offsets, samples), plain)


def test_each_bin_is_that_bin_of_its_box_moved_by_the_offset():
    features, boxes, offsets = inputs(0, 50, 3)
    pooled = deformable_roi_align(features, boxes, offsets, 4)
    for row, column in torch.cartesian_prod(torch.arange(3), torch.arange(3)):
        move = offsets[:, :, row, column] * (boxes[:, 2:] - boxes[:, :2])
        plain = roi_align(features, [boxes + move.repeat(1, 2)], 3, sampling_ratio=4, aligned=True)
        torch.testing.assert_close(pooled[..., row, column], plain[..., row, column])


def test_gradients_equal_finite_differences():
    features, boxes, offsets = inputs(0, 6, 2)
    assert torch.autograd.gradcheck(
        lambda features, offsets: deformable_roi_align(features, boxes, offsets, 2),
        (features.requires_grad_(), offsets.requires_grad_()),
    )
