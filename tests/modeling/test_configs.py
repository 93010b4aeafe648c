import pytest
import torch
from detectron2.modeling import build_model
from support import CONFIGS, NARROW, config, example, losses_of, seeded_model

from relation_rcnn import InputError
from relation_rcnn.speed import accelerate

FILES = sorted(path for path in CONFIGS.rglob("*.yaml") if path.name != "base.yaml")
BOXES_ONLY = {"MODEL.MASK_ON": False, "MODEL.KEYPOINT_ON": False}  # test_family.py has the rest


@pytest.mark.parametrize("file", FILES, ids=lambda path: str(path.relative_to(CONFIGS)))
def test_every_config_detects_and_takes_a_training_step(file):
    if file.name.startswith("deformable"):
        pytest.importorskip("detectron2._C", reason="an uncompiled Detectron2 has no DeformConv")
    settings = BOXES_ONLY | {"MODEL.RESNETS.DEFORM_NUM_GROUPS": 2, "MODEL.REDUCED_CHANNELS": 16}
    model = accelerate(seeded_model(config(settings, file)))
    with torch.no_grad():
        assert model([example()])[0]["instances"].scores.isfinite().all()
    sum(losses_of(model, [example(), example(0, seed=1)]).values()).backward()
    for name, parameter in model.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), name


def count(name):
    cfg = config({"MODEL.ROI_HEADS.NUM_CLASSES": 80}, CONFIGS / "paper" / name, narrow=False)
    with torch.device("meta"):
        cfg.MODEL.DEVICE = "meta"
        return {key: value.numel() for key, value in build_model(cfg).named_parameters()}


def test_parameter_counts_agree_with_the_paper():
    base, full = count("faster_rcnn.yaml"), count("faster_rcnn_relation_learned_nms.yaml")

    def units(counts, part=""):
        return round(sum(size for key, size in counts.items() if part in key) / 2**20, 1)

    assert units(base) == pytest.approx(58.3, rel=0.01)
    assert units(full, "box_head.relations") == 6.0
    assert units(full, "postprocessor.network.relation") == 0.3
    assert units(full, "postprocessor") == 0.5  # with the rank and appearance embeddings


def test_a_batch_norm_timm_backbone_is_frozen_and_pyramidal():
    settings = {key: NARROW[key] for key in ("MODEL.FPN.OUT_CHANNELS",)}
    cfg = config(
        settings | {"MODEL.TIMM.NAME": "mobilenetv3_small_050"}, CONFIGS / "relation_tiny.yaml"
    )
    backbone = build_model(cfg).backbone.train()
    before = {key: value.clone() for key, value in backbone.state_dict().items()}
    assert backbone(torch.randn(1, 3, 64, 96))["p3"].shape == (1, 16, 8, 12)
    torch.testing.assert_close(dict(backbone.state_dict()), before)


@pytest.mark.parametrize("name", ["nope", "resnet18.nope", "test_vit", "xcit_nano_12_p16_224"])
def test_an_unknown_or_unsuited_timm_model_is_named(name):
    with pytest.raises(InputError, match=f"MODEL.TIMM.NAME is '{name}'"):
        seeded_model(config({"MODEL.TIMM.NAME": name}, CONFIGS / "relation_tiny.yaml"))
