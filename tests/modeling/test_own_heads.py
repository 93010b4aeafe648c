"""Heads and architectures that a user wrote, or gave a shape of their own."""

import pytest
from detectron2.config import LazyConfig, instantiate
from detectron2.modeling import (
    META_ARCH_REGISTRY,
    ROI_BOX_HEAD_REGISTRY,
    ROI_HEADS_REGISTRY,
    GeneralizedRCNN,
    StandardROIHeads,
)
from detectron2.modeling.roi_heads import FastRCNNConvFCHead
from projects import (
    Project,
    assert_refused,
    five_lines,
    no_plots,  # noqa: F401
    registered,  # noqa: F401
    walk_upgrade,
)
from support import (
    CONFIGS,
    assert_same_detections,
)

from relation_rcnn import InputError
from relation_rcnn.modeling import NMS


@ROI_BOX_HEAD_REGISTRY.register()
class OwnWidthHead(FastRCNNConvFCHead):
    @classmethod
    def from_config(cls, cfg, input_shape):
        return super().from_config(cfg, input_shape) | {"fc_dims": [12]}


@ROI_HEADS_REGISTRY.register()
class OwnROIHeads(StandardROIHeads):
    pass


@META_ARCH_REGISTRY.register()
class OwnInference(GeneralizedRCNN):
    def inference(self, *args, **options):
        return super().inference(*args, **options)


def test_upgrade_takes_a_box_head_whose_width_the_config_does_not_tell(tmp_path):
    project = Project("own", tmp_path, {"MODEL.ROI_BOX_HEAD.NAME": "OwnWidthHead"})
    assert list(walk_upgrade(project)) == [0]


@pytest.mark.parametrize(
    "key, name",
    [("MODEL.ROI_HEADS.NAME", "OwnROIHeads"), ("MODEL.META_ARCHITECTURE", "OwnInference")],
)
def test_upgrade_does_not_drop_a_users_own_logic(tmp_path, capsys, key, name):
    assert_refused(Project("own", tmp_path, {key: name}).run("upgrade"), capsys, name)


def test_lazy_heads_follow_their_box_predictor():
    heads = LazyConfig.load(str(CONFIGS / "relation_fpn_lazy.py")).model.roi_heads
    heads.box_head.fc_dims = [16, 16]
    heads.box_predictor.input_shape = heads.postprocessor.feature_dim = 16
    heads.box_predictor.update(test_score_thresh=0.0, test_topk_per_image=7, test_nms_thresh=0.3)
    learned = instantiate(heads).postprocessor
    assert (learned.score_threshold, learned.detections_per_image) == (0.0, 7)
    heads.postprocessor = {"_target_": NMS, "detections_per_image": 100}
    greedy = instantiate(heads).postprocessor
    assert (greedy.iou_threshold, greedy.detections_per_image) == (0.3, 100)


def test_a_head_of_one_odd_layer_takes_the_line_that_the_docs_give(tmp_path):
    head = {"MODEL.ROI_BOX_HEAD.NUM_FC": 1, "MODEL.ROI_BOX_HEAD.FC_DIM": 40}
    project = Project("Faster R-CNN", tmp_path, head)
    lines = five_lines(project.kind) | {"MODEL.POSTPROCESSOR.NAME": "NMS"}
    with pytest.raises(InputError, match=r"such as \(1,\)"):
        project.detect(lines)
    lines |= {"MODEL.RELATION.NUM_MODULES": [1], "MODEL.RELATION.NUM_RELATIONS": 8}
    assert_same_detections(project.detect(lines)["instances"], project.detect()["instances"])
