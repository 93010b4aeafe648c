"""An image's cost follows its own objects."""

import json

from support import FPN, NARROW, results_in, run, write_shapes

from relation_rcnn.modeling import RelationROIHeads

QUICK = NARROW | {"MODEL.WEIGHTS": "", "SOLVER.MAX_ITER": 1, "MODEL.RPN.NMS_THRESH": 1.0}


def test_only_a_crowded_image_gets_more_proposals(tmp_path, monkeypatch):
    data = write_shapes(tmp_path / "data", (2, 2))
    for file in data.glob("*/*.json"):
        content = json.loads(file.read_text())
        crowd = [{"bbox": [7 * (i % 12), 7 * (i // 12), 6, 6], "id": 9 + i} for i in range(118)]
        content["annotations"] += [{"image_id": 0, "category_id": 1} | box for box in crowd]
        file.write_text(json.dumps(content))
    seen, run_stages = [], RelationROIHeads._run_stages

    def noting(self, features, boxes, *rest):
        seen.extend(len(image) for image in boxes)
        return run_stages(self, features, boxes, *rest)

    monkeypatch.setattr(RelationROIHeads, "_run_stages", noting)
    output = tmp_path / "run"
    assert run("train", "--data", data, "--config-file", FPN, "--output", output, QUICK) == 0
    assert sorted(seen[:2]) == [40 + 2, 600 + 120] and seen[2:4] == [40, 600]
    assert results_in(output)["coverage"]["max_detections"] == 200

    flags = "--data", data, "--weights", output / "model_final.pth", "--output", output
    for settings, expected in ({}, [40, 600]), ({"TEST.DETECTIONS_PER_IMAGE": 30}, [40, 40]):
        seen.clear()
        assert run("eval", *flags, settings) == 0
        assert seen == expected
