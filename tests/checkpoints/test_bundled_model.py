"""The bundled model was retrained under its name, and configs that name it still run."""

from pathlib import Path

import cv2

from relation_rcnn import Detector

HERE = Path(__file__).parent


def test_the_first_release_s_config_finds_the_cat():
    detector = Detector(config_file=HERE / "format_1/relation_tiny.yaml")
    found = detector(cv2.imread(str(HERE.parents[1] / "demo/images/cat.jpg")))["instances"]
    confident = found.pred_classes[found.scores > 0.5].tolist()
    assert [detector.class_names[index] for index in confident] == ["cat"]
