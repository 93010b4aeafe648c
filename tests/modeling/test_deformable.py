"""Deformable RoI pooling and deformable convolution, in a detector."""

import pytest
import torch
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes
from support import CONFIGS, assert_near, config, example, losses_of, random_boxes, seeded_model

from relation_rcnn import InputError
from relation_rcnn.modeling.deformable_pooler import DeformableROIPooler
from relation_rcnn.speed import accelerate
from relation_rcnn.training.solver import build_optimizer

SCALES = [1 / 8, 1 / 16, 1 / 32]
POOLING = {
    "MODEL.ROI_BOX_HEAD.DEFORMABLE_POOLING": True,
    "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": 2,
}


def pyramid():
    torch.manual_seed(0)
    return [torch.randn(2, 2, int(640 * s), int(800 * s), dtype=torch.float64) for s in SCALES]


@pytest.mark.parametrize("counts", [(30, 20), (0, 5), (0, 0)])
def test_an_untrained_pooler_equals_detectron2s(counts):
    maps = [level.float() for level in pyramid()]
    boxes = [Boxes(random_boxes(count, count, 1200)) for count in counts]
    pooler = DeformableROIPooler(channels=2, output_size=3, scales=SCALES)
    found, expected = pooler(maps, boxes), ROIPooler(3, SCALES, 4, "ROIAlignV2")(maps, boxes)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    found.sum().backward()
    assert pooler.offset.weight.grad.any() == any(counts)  # and never None, as DDP requires


def test_the_poolers_gradients_equal_finite_differences():
    maps = [level.requires_grad_() for level in pyramid()]
    boxes = [Boxes(random_boxes(4, seed, 1200)) for seed in (0, 1)]
    for each in boxes:
        each.tensor = each.tensor.double()
    pooler = DeformableROIPooler(channels=2, output_size=2, scales=SCALES).double()

    def pool(weight, *maps):
        return torch.func.functional_call(pooler, {"offset.weight": weight}, (list(maps), boxes))

    weight = torch.randn_like(pooler.offset.weight).requires_grad_()
    assert torch.autograd.gradcheck(pool, (weight, *maps), eps=1e-8, fast_mode=True)


def test_an_exported_pooler_takes_other_sizes_and_levels_with_no_box(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")

    class OneImage(DeformableROIPooler):
        def forward(self, boxes, *maps):
            return super().forward(list(maps), [Boxes(boxes)])

    pooler, maps = OneImage(channels=2, output_size=3, scales=SCALES), pyramid()
    torch.nn.init.normal_(pooler.offset.weight)
    traced = random_boxes(30, side=1200), *(level[:1].float() for level in maps)
    axes = {"boxes": [0], "p3": [2, 3], "p4": [2, 3], "p5": [2, 3]}
    path = str(tmp_path / "pooler.onnx")
    options = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": 18}
    torch.onnx.export(pooler, traced, path, dynamo=False, **options)
    inputs = random_boxes(2, side=200), *(level[1:, :, 5:].float() for level in maps)
    (found,) = onnxruntime.InferenceSession(path).run(
        None, {name: x.numpy() for name, x in zip(axes, inputs)}
    )
    assert_near(torch.from_numpy(found), pooler(*inputs), 1e-4)


def test_the_offsets_train_at_a_hundredth_of_the_rate():
    cfg = config(POOLING)
    model = accelerate(seeded_model(cfg))
    sum(losses_of(model, [example(), example(0)]).values()).backward()
    weight = model.roi_heads.box_pooler.offset.weight
    build_optimizer(cfg, model).step()
    assert_near(weight, -0.01 * cfg.SOLVER.BASE_LR * weight.grad, 1e-4)


@pytest.mark.parametrize("key, value", [("TYPE", "ROIPool"), ("SAMPLING_RATIO", 0)])
def test_pooling_that_it_cannot_start_from_is_refused(key, value):
    with pytest.raises(InputError, match=f"POOLER_{key}"):
        seeded_model(config(POOLING | {f"MODEL.ROI_BOX_HEAD.POOLER_{key}": value}))


def test_modulated_convolution_trains_on_channels_last_maps():
    pytest.importorskip("detectron2._C", reason="an uncompiled Detectron2 has no DeformConv")
    settings = {"MODEL.RESNETS.DEFORM_MODULATED": True, "MODEL.RESNETS.DEPTH": 50}
    model = accelerate(seeded_model(config(settings, CONFIGS / "paper/deformable.yaml")))
    block = model.backbone.bottom_up.res5[0]
    conv = block.conv2
    x = torch.randn(2, conv.in_channels, 5, 6).to(memory_format=torch.channels_last)
    offset, mask = torch.zeros(2, 72, 5, 6), torch.full((2, 36, 5, 6), 0.25)
    plain = torch.conv2d(x, conv.weight, None, conv.stride, conv.padding, conv.dilation)
    assert_near(conv(x, offset, mask), conv.norm(plain / 4), 1e-5)
    sum(losses_of(model, [example()]).values()).backward()
    assert block.conv2_offset.weight.grad.flatten(1).any(dim=1)[72:].any()
