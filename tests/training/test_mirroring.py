"""Mirroring never contradicts the labels."""

import json

import cv2
import numpy as np
import pytest
from builders import coco_document
from detectron2.data import DatasetMapper
from support import FPN, NARROW, assert_same_detections, config, photo, run, seeded_model, words

from relation_rcnn import Detector, InputError, Trainer
from relation_rcnn.checkpoints.format import read_checkpoint, write_checkpoint
from relation_rcnn.checkpoints.settings import FLIP, MIRRORED, TEST_FLIP, Settings
from relation_rcnn.data.mirroring import find_mirroring
from relation_rcnn.data.named_splits import Datasets, Split
from relation_rcnn.data.sides import flip_pairs
from relation_rcnn.training.mapper import TrainingMapper

FDI = [f"{q}{n}" for q in (1, 2, 4, 3) for n in (range(8, 0, -1) if q in (1, 4) else range(1, 9))]
ONE_STEP = NARROW | {"SOLVER.MAX_ITER": 1}


def split_of(names, images, **fields):
    """Each image is 1,000 wide, and a list of a class's index and its box's x."""
    boxes = [
        [{"bbox": [x, 5, 20, 20], "bbox_mode": 1, "category_id": int(c)} for c, x in image]
        for image in images
    ]
    return Split("s", [{"width": 1000, "annotations": b} for b in boxes], names, names, **fields)


def arch(rng):
    """Two rows of teeth, anywhere in the image, of which some are missing."""
    start = rng.uniform(0, 660)
    return [(c, start + 20 * (c % 16) + rng.normal(0, 3)) for c in range(32) if rng.random() > 0.15]


def allowed(names, images):
    return find_mirroring(names, [split_of(names, images)]).allowed


@pytest.mark.parametrize(
    "names, expected",
    [
        (["left_hand", "head", "right_hand"], (2, 1, 0)),
        (["Turn Right", "turn-left"], (1, 0)),
        (["LeftEye", "RightEye", "kidney_L", "kidney_R"], (1, 0, 3, 2)),
        (["lefthand", "righthand", "左手", "右手"], (1, 0, 3, 2)),
        (["left_to_right", "right_to_left"], (1, 0)),
        (["leftover", "bright", "copyright", "size L", "size M"], ()),
        (["turn left", "stop"], None),
        (["A", "L", "R"], None),
    ],
)
def test_names_swap_or_forbid_it(names, expected):
    found = find_mirroring(names)
    assert (found.classes if found.allowed else None) == expected


@pytest.mark.parametrize("seed", range(5))
def test_places_forbid_it_only_where_classes_differ_by_side(seed):
    rng = np.random.default_rng(seed)
    arches = [arch(rng) for _ in range(5 + 20 * seed)]
    assert not allowed(FDI, arches)
    assert not allowed([str(n) for n in range(1, 33)], arches)
    assert allowed(FDI, [[(c, rng.uniform(0, 980)) for c, _ in image] for image in arches])
    kinds = [[(int(FDI[c][1]) - 1, x) for c, x in image] for image in arches]  # on both sides
    assert allowed(list("abcdefgh"), kinds)

    alone = [[(i % 2, 500 * (i % 2) + rng.uniform(0, 450))] for i in range(30)]
    assert not allowed(["driver", "passenger"], alone)
    assert allowed(["left seat", "right seat"], alone)
    assert allowed(["a", "b"], [[(c, x % 500)] for [(c, x)] in alone])  # all in one half


def test_keypoints_need_pairs_that_agree_with_their_places():
    def mirrored(names, flips):
        split = split_of(["a"], [[(0, 0)]] * 8, keypoint_names=names, keypoint_flips=flips)
        for box in split.objects:
            box["keypoints"] = [2, 9, 2, 18, 9, 2, 10, 20, 2]
        assert find_mirroring(["a"], [split]).allowed
        return find_mirroring(["a"], [split], keypoints=True).allowed

    assert mirrored(list("012"), [("0", "1")])
    assert not mirrored(list("012"), [])
    assert not mirrored(list("012"), [("0", "2")])


def test_public_datasets_are_mirrored(real_data):
    for name in ("aquarium", "bccd", "voc5", "coco"):
        cfg = config({"DATASETS.ROOT": str(real_data / name)})
        splits = Datasets(cfg).train()
        assert find_mirroring(splits[0].classes, splits) == (True, (), "")


def write_pairs(root, names, sides):
    """A white box of the first class and a grey one of the second; `sides` says which is left."""
    (root / "train").mkdir(parents=True)
    labels = {}
    for index, side in enumerate(sides):
        image = np.full((32, 64, 3), index, np.uint8)
        places = (4, 40) if side == 0 else (40, 4)
        for x, shade in zip(places, (255, 128)):
            image[8:24, x : x + 20] = shade
        cv2.imwrite(str(root / f"train/{index}.png"), image)
        labels[f"{index}.png"] = [(name, x, 8, 20, 16) for name, x in zip(names, places)]
    categories = [{"id": i, "name": name} for i, name in enumerate(names)]
    (root / "train/_annotations.coco.json").write_text(
        json.dumps(coco_document(labels, categories))
    )
    return root


def test_a_run_keeps_its_decision_and_other_data_gets_its_own(tmp_path, capsys):
    def train(output, *flags):
        assert run("train", "--output", tmp_path / output, *flags) == 0
        last = read_checkpoint(str(tmp_path / output / "model_final.pth"))
        return last.stored(FLIP) or "horizontal", last.stored(TEST_FLIP) is None

    start = ONE_STEP | {"DATASETS.HOLD_OUT": "none"}
    sided = write_pairs(tmp_path / "sided", ["11", "21"], [0] * 8)
    mixed = write_pairs(tmp_path / "mixed", ["11", "21"], [0, 1] * 4)
    flags = "--config-file", FPN, "--data", sided, start | {"MODEL.WEIGHTS": ""}
    assert train("a", *flags) == ("none", False)
    assert "not mirrored, because the classes differ by side (11 lies" in capsys.readouterr().out
    weights = tmp_path / "a/model_final.pth"
    assert not Settings.for_weights(FPN, str(weights)).cfg.TEST.AUG.FLIP
    assert train("b", "--weights", weights, "--data", mixed, start) == ("horizontal", True)
    assert train("a", "--resume", "--data", mixed, {"SOLVER.MAX_ITER": 2}) == ("none", False)


@pytest.mark.parametrize("stock_mapper", [False, True])
def test_the_left_class_is_on_the_left_in_every_training_example(tmp_path, stock_mapper):
    class Own(Trainer):
        @classmethod
        def build_mapper(cls, cfg):
            return (DatasetMapper if stock_mapper else TrainingMapper)(cfg, is_train=True)

    data = write_pairs(tmp_path / "data", ["left", "right"], [0] * 4)
    opts = {"DATASETS.ROOT": data, "OUTPUT_DIR": tmp_path, "MODEL.ROI_HEADS.NUM_CLASSES": 2}
    settings = Settings.for_weights(FPN, None, words(ONE_STEP | opts | {"MODEL.WEIGHTS": ""}))
    settings.fit_mirroring(Datasets(settings.cfg).train(), ["left", "right"])
    np.random.seed(0)
    shades = set()
    for _, batch in zip(range(10), Own(settings.cfg).data_loader):
        for example in batch:
            found = example["instances"]
            assert found.gt_classes[found.gt_boxes.tensor[:, 0].argsort()].tolist() == [0, 1]
            shades.add(int(example["image"][0, 48, 40]))
    assert shades == ({255} if stock_mapper else {255, 128})


def test_test_time_augmentation_swaps_the_classes_back(tmp_path):
    def saved(settings):
        views = {"TEST.AUG.ENABLED": True, "TEST.AUG.MIN_SIZES": (96,)}
        cfg = config(views | {"MODEL.POSTPROCESSOR.NAME": "NMS"} | settings)
        weights = seeded_model(cfg).state_dict()
        write_checkpoint(tmp_path / "m.pth", weights, cfg, ["left ear", "nose", "right ear"])
        return tmp_path / "m.pth"

    image = cv2.resize(photo(), (96, 96))
    detector = Detector(saved({MIRRORED: (2, 1, 0)}))
    found, opposite = (detector(view)["instances"] for view in (image, image[:, ::-1].copy()))
    opposite.pred_boxes.tensor[:, [0, 2]] = 96 - opposite.pred_boxes.tensor[:, [2, 0]]
    opposite.pred_classes = 2 - opposite.pred_classes
    assert_same_detections(found, opposite)
    assert not Detector(saved({})).cfg.TEST.AUG.FLIP  # it was not trained to swap them
    with pytest.raises(InputError, match="swap them in pairs"):
        Detector(saved({MIRRORED: (1, 2, 0)}))


def test_one_sided_pair_counts_among_many_classes_and_a_habit_is_reported(caplog, monkeypatch):
    names, rng = [f"class {index}" for index in range(60)], np.random.default_rng(0)

    def scenes(exceptions):
        pairs = [[(int(i < exceptions), 100), (int(i >= exceptions), 200)] for i in range(100)]
        return pairs + [[(c, rng.uniform(0, 980))] for c in range(2, 60) for _ in range(2)]

    assert not allowed(names, scenes(0))
    monkeypatch.setattr("relation_rcnn.data.mirroring.logger.handlers", [caplog.handler])
    with caplog.at_level("INFO", "relation_rcnn.data.mirroring"):
        assert allowed(names, scenes(7))
    assert "class 0 mostly lies to the left of class 1" in caplog.text


def test_keypoints_pair_by_the_same_words_as_classes():
    names = ["nose", "LEye", "REye", "oeil gauche", "oeil droite", "left paw"]
    assert flip_pairs(names) == [("LEye", "REye"), ("oeil gauche", "oeil droite")]
