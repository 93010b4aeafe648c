import pytest
import torch
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances
from support import (
    CONFIGS,
    STOCK,
    assert_same_detections,
    config,
    example,
    losses_of,
    random_boxes,
    seeded_model,
)

from relation_rcnn import InputError

POSTPROCESSORS = ["NMS", "SoftNMS", "LearnedNMS"]
PAPER_NMS = {
    f"MODEL.POSTPROCESSOR.LEARNED_NMS.{key}": value
    for key, value in {
        "GEOMETRY": "relative",
        "RANK": "rank",
        "SAFE_START": False,
        "CANDIDATES_PER_CLASS": 10,
    }.items()
}
CASCADE = {
    "MODEL.ROI_HEADS.NAME": "RelationCascadeROIHeads",
    "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True,
}
SIZE = (96, 128)


def maps(count=1):
    generator = torch.Generator().manual_seed(0)
    shapes = {f"p{level}": (count, 16, 96 >> level, 128 >> level) for level in range(2, 6)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def proposals(boxes):
    return Instances(SIZE, proposal_boxes=Boxes(boxes), objectness_logits=torch.zeros(len(boxes)))


@torch.no_grad()
def detect(model, *inputs):
    return [output["instances"] for output in model.eval()(list(inputs))]


@pytest.mark.parametrize("agnostic", [False, True])
@pytest.mark.parametrize("head", ["RelationBoxHead", "FastRCNNConvFCHead"])
def test_stock_weights_with_nms_give_stock_detections(agnostic, head):
    shared = {
        "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": agnostic,
        "MODEL.ROI_BOX_HEAD.NUM_CONV": 1,
    }
    stock = seeded_model(config(shared | STOCK))
    ours = build_model(
        config(shared | {"MODEL.POSTPROCESSOR.NAME": "NMS", "MODEL.ROI_BOX_HEAD.NAME": head})
    )
    assert not ours.load_state_dict(stock.state_dict(), strict=False).unexpected_keys
    assert_same_detections(*detect(stock, example()), *detect(ours, example()), tolerance=1e-6)


@pytest.mark.parametrize("family", ["mask", "keypoint", "cascade"])
def test_the_family_loses_nothing_from_stock_weights(family):
    file = CONFIGS / f"relation_{family}_fpn.yaml"
    heads = {"MODEL.ROI_HEADS.NAME": "CascadeROIHeads"} if family == "cascade" else {}
    stock = seeded_model(config(STOCK | heads, file))
    ours = build_model(config({"MODEL.POSTPROCESSOR.NAME": "NMS"}, file))
    assert not ours.load_state_dict(stock.state_dict(), strict=False).unexpected_keys
    (expected,), (found,) = detect(stock, example()), detect(ours, example())
    assert_same_detections(expected, found, tolerance=1e-5)
    field = "pred_keypoints" if family == "keypoint" else "pred_masks"
    torch.testing.assert_close(found.get(field), expected.get(field))


@pytest.mark.parametrize("postprocessor", POSTPROCESSORS)
def test_results_do_not_depend_on_proposal_order(postprocessor):
    heads = seeded_model(config({"MODEL.POSTPROCESSOR.NAME": postprocessor})).roi_heads
    boxes = random_boxes(40)
    with torch.no_grad():
        results = [heads(None, maps(), [proposals(b)])[0][0] for b in (boxes, boxes.flip(0))]
    assert_same_detections(*results)


@pytest.mark.parametrize("settings", [{}, CASCADE, PAPER_NMS])
def test_results_do_not_depend_on_batch_mates(settings):
    model = seeded_model(config(settings))
    together = detect(model, example(seed=1), example(), example(seed=2))
    assert_same_detections(*detect(model, example()), together[1])


@pytest.mark.parametrize("settings", [{}, CASCADE])
def test_ground_truth_never_reaches_the_proposals_or_the_candidates(settings):
    heads = seeded_model(config(settings | {"MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 8})).roi_heads
    boxes, seen = [proposals(random_boxes(30))], []
    heads.postprocessor.losses = lambda predictions, _: seen.append(predictions[0]) or {}
    losses_of(heads, None, maps(), boxes, [example(5)["instances"]])
    (tested,) = heads.eval().predict(maps(), boxes)
    torch.testing.assert_close(seen[0], tested._replace(objectness=None), atol=1e-3, rtol=1e-4)


def test_ohem_takes_the_highest_losses():
    def loss(sampling):
        settings = {
            "MODEL.RELATION.LOSS_SAMPLING": sampling,
            "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 4,
        }
        heads = seeded_model(config(settings)).roi_heads
        results = []
        for _ in range(5):
            _, losses = losses_of(
                heads, None, maps(), [proposals(random_boxes(40))], [example()["instances"]]
            )
            results.append((losses["loss_cls"] + losses["loss_box_reg"]).item())
        return results

    hard, random = loss("ohem"), loss("random")
    assert len(set(hard)) == 1 and hard[0] > max(random)


EDGES = {
    "no objects": (random_boxes(10), 0),
    "no proposals": (torch.zeros(0, 4), 2),
    "nothing at all": (torch.zeros(0, 4), 0),
    "one proposal": (random_boxes(1), 2),
    "identical": (random_boxes(1).repeat(6, 1), 2),
    "no area": (torch.tensor([[5.0, 5, 5, 5], [5, 5, 5, 40], [0, 0, 30, 30]]), 2),
}


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, CASCADE, PAPER_NMS | {"MODEL.RELATION.LOSS_SAMPLING": "ohem"}]
)
@pytest.mark.parametrize("edge", EDGES)
def test_losses_and_gradients_are_finite_and_reach_every_parameter(edge, settings, half):
    boxes, objects = EDGES[edge]
    heads = seeded_model(config(settings)).roi_heads
    with torch.autocast("cpu", enabled=half):
        _, losses = losses_of(
            heads, None, maps(), [proposals(boxes)], [example(objects)["instances"]]
        )
        with torch.no_grad():
            (found,), _ = heads.eval()(None, maps(), [proposals(boxes)])
    sum(losses.values()).backward()
    assert "loss_duplicates" in losses and all(loss.isfinite() for loss in losses.values())
    for name, parameter in heads.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), name
    assert found.scores.dtype == torch.float32 and found.pred_boxes.tensor.isfinite().all()


def test_the_duplicate_loss_reaches_the_box_head():
    model = seeded_model(config())
    losses_of(model, [example()])["loss_duplicates"].backward()
    assert model.roi_heads.box_head.fc1.weight.grad.abs().sum() > 0
    assert model.roi_heads.box_predictor.bbox_pred.weight.grad is None


def test_train_on_pred_boxes_hands_on_regressed_boxes():
    boxes = random_boxes(10)
    for regressed in (False, True):
        settings = {"MODEL.ROI_BOX_HEAD.TRAIN_ON_PRED_BOXES": regressed}
        heads = seeded_model(config(settings)).roi_heads
        (sample,), _ = losses_of(heads, None, maps(), [proposals(boxes)], [example(0)["instances"]])
        assert torch.isin(sample.proposal_boxes.tensor, boxes).all() != regressed


@pytest.mark.parametrize("counts", [(0, 0), (1, 0), (0, 1), (2, 3)])
def test_any_number_of_modules(counts):
    head = seeded_model(config({"MODEL.RELATION.NUM_MODULES": counts})).roi_heads.box_head
    assert tuple(len(group) for group in head.relations) == counts
    assert head(torch.randn(5, 16, 7, 7), [random_boxes(5)], [None]).shape == (5, 32)


@pytest.mark.parametrize(
    "settings, key",
    [
        (STOCK | {"MODEL.ROI_BOX_HEAD.NAME": "RelationBoxHead"}, "NAME to RelationROIHeads"),
        (STOCK | {"MODEL.POSTPROCESSOR.NAME": "LearnedNMS"}, "NAME to RelationROIHeads"),
        (CASCADE | {"MODEL.ROI_HEADS.NAME": "CascadeROIHeads"}, "to RelationCascadeROIHeads"),
        ({"MODEL.POSTPROCESSOR.NAME": "Learned"}, "MODEL.POSTPROCESSOR.NAME"),
        ({"MODEL.RELATION.NUM_MODULES": (1,)}, "NUM_MODULES"),
        ({"MODEL.RELATION.LOSS_SAMPLING": "hard"}, "LOSS_SAMPLING"),
    ],
)
def test_a_setting_that_cannot_work_names_its_key(settings, key):
    with pytest.raises(InputError, match=key):
        build_model(config(settings))
