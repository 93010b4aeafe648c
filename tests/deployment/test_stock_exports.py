"""Stock models in an ONNX file: their own NMS, their masks and their keypoints."""

import re

import cv2
import numpy as np
import onnxruntime
import pytest
from detectron2.modeling import (
    ROI_MASK_HEAD_REGISTRY,
)
from detectron2.modeling.roi_heads import MaskRCNNConvUpsampleHead
from projects import (  # noqa: F401
    KEYPOINTS,
    MASKS,
    Project,
    assert_refused,
    assert_same_instances,
    no_plots,
    registered,  # noqa: F401
)
from support import (
    ROOT,
)

from relation_rcnn import Detector, InputError, export

AGNOSTIC_MASKS = {"MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK": True}


@pytest.mark.parametrize("kind", ["Faster R-CNN", "Cascade R-CNN", "C4"])
def test_a_stock_model_exports_with_its_own_nms_as_the_refusal_advises(kind, tmp_path):
    heads = {"Faster R-CNN": {}, "Cascade R-CNN": MASKS | AGNOSTIC_MASKS, "C4": MASKS}[kind]
    project = Project(kind, tmp_path, heads | {"TEST.DETECTIONS_PER_IMAGE": 100})
    model = {"weights": project.weights, "config_file": project.cfg, "output": tmp_path / "m.onnx"}
    with pytest.raises(InputError) as refusal:
        export(**model)
    file = export(**model, opts=re.search(r"set (\S+) (\w+)", str(refusal.value)).groups())
    assert_same_instances(Detector(file)(project.image)["instances"], project.detect()["instances"])


def test_a_graph_that_was_traced_on_no_detections_takes_any_number(tmp_path, monkeypatch):
    """The graph is traced on a flat image, in which nothing passes the threshold."""
    project = Project(
        "Keypoint R-CNN", tmp_path, MASKS | {"MODEL.ROI_HEADS.NAME": "RelationROIHeads"}
    )
    grey = np.full((96, 96, 3), (104, 116, 124), np.uint8)
    best = Detector(project.weights, project.cfg)(grey)["instances"].scores.max().item()
    strict = {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": best + 0.02}
    monkeypatch.setattr("relation_rcnn.deployment.export_run.read_image", lambda _: grey)
    assert project.run("export", strict, output=tmp_path / "m.onnx") == 0
    empty, found = (o["instances"] for o in Detector(tmp_path / "m.onnx")([grey, project.image]))
    assert empty.pred_masks.shape == (0, 96, 96) and empty.pred_keypoints.shape == (0, KEYPOINTS, 3)
    assert_same_instances(found, project.detect(strict)["instances"])


def test_the_docs_paste_a_mask_as_detectron2_does(tmp_path):
    """The image is resized, so masks and keypoints must be brought back to its own pixels."""
    project = Project(
        "Keypoint R-CNN", tmp_path, MASKS | {"MODEL.ROI_HEADS.NAME": "RelationROIHeads"}
    )
    assert project.run("export", output=tmp_path / "m.onnx") == 0
    image = cv2.resize(cv2.imread(project.image), (256, 192))
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    shapes = {output.name: output.shape[1:] for output in session.get_outputs()}
    assert list(shapes.items())[3:] == [("masks", [28, 28]), ("keypoints", [KEYPOINTS, 3])]
    boxes, _, _, masks, keypoints = session.run(None, {"image": image})

    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs/deployment.md").read_text(), re.S)
    docs = {}
    exec(next(snippet for snippet in snippets if "def paste" in snippet), docs)
    pasted = np.stack([docs["paste"](*each, *image.shape[:2]) for each in zip(masks, boxes)])
    stock = ["MODEL.ROI_HEADS.NAME", "StandardROIHeads"]
    expected = Detector(project.weights, project.cfg, opts=stock)(image)["instances"].to("cpu")
    wanted = np.asarray(expected.pred_masks)
    assert wanted.any() and (pasted != wanted).sum() < 0.01 * wanted.sum()
    np.testing.assert_allclose(keypoints, expected.pred_keypoints, rtol=1e-3, atol=1e-5)


@ROI_MASK_HEAD_REGISTRY.register()
class OwnForwardMaskHead(MaskRCNNConvUpsampleHead):
    def forward(self, x, instances):
        return super().forward(-x, instances)


def test_a_mask_head_with_steps_of_its_own_is_refused(tmp_path, capsys):
    names = {
        "MODEL.ROI_HEADS.NAME": "RelationROIHeads",
        "MODEL.ROI_MASK_HEAD.NAME": "OwnForwardMaskHead",
    }
    status = Project("Mask R-CNN", tmp_path, names).run("export", output=tmp_path / "m.onnx")
    assert_refused(status, capsys, "set MODEL.MASK_ON False")
