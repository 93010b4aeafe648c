import pytest
import torch
from support import random_boxes
from torchvision.ops import roi_align

from relation_rcnn.layers.crops import CONTEXT, crop_maps, crop_pixels


@pytest.mark.parametrize("seed", range(3))
def test_crops_equal_roi_align_on_each_boxs_level(seed):
    torch.manual_seed(seed)
    strides, boxes = [4, 8, 16], 120 + random_boxes(40, seed, 160)
    maps = [torch.randn(1, 5, 352 // stride, 384 // stride) for stride in strides]
    centres, sizes = (boxes[:, :2] + boxes[:, 2:]) / 2, CONTEXT * (boxes[:, 2:] - boxes[:, :2])
    grown = torch.cat([centres - sizes / 2, centres + sizes / 2], dim=1)
    levels = (sizes.prod(dim=1).sqrt() / 6 / 4).log2().floor().clamp(0, 2).long()
    pooled = torch.stack([roi_align(m, [grown], 6, 1 / s, 1, True) for m, s in zip(maps, strides)])
    assert len(levels.unique()) > 1
    expected = pooled[levels, torch.arange(40)]
    torch.testing.assert_close(crop_maps(maps, strides, boxes, 6), expected, atol=1e-3, rtol=0)


def test_pixel_crops_ignore_the_mean_and_are_zero_outside_the_image():
    image = 255 * torch.rand(1, 3, 64, 64, generator=torch.manual_seed(0))
    corner, boxes = torch.tensor([50.0, 64]), torch.tensor([[30.0, 20, 50, 40]])
    crop = crop_pixels(image, corner, boxes, 12)
    torch.testing.assert_close(crop, crop_pixels(image - 110, corner, boxes, 12), atol=1e-4, rtol=0)
    assert crop[..., :10].all() and not crop[..., 10:].any()
