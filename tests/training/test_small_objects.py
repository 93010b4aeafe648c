"""Training on windows, where resizing whole images would make the objects too small."""

import json

import cv2
import numpy as np
import pytest
from support import SMALL_INPUT, TINY, config, results_in, run, seeded_model

from relation_rcnn import Detector
from relation_rcnn.checkpoints.settings import Settings
from relation_rcnn.training.mapper import TrainingMapper
from relation_rcnn.training.training_data import TrainingData, fit_tiles
from relation_rcnn.upgrading.frozen_detector import FrozenDetector, random_views

HEIGHT, WIDTH, SIDE = 280, 330, 24


@pytest.fixture(scope="module")
def specks(tmp_path_factory):
    """White squares, which are 8 pixels wide once their image is 96 high."""
    root, rng = tmp_path_factory.mktemp("specks"), np.random.default_rng(0)
    for split, count in (("train", 2), ("val", 1)):
        (root / split).mkdir()
        images, labels = [], []
        for index in range(count):
            image = rng.integers(0, 60, (HEIGHT, WIDTH, 3), dtype=np.uint8)
            for cell in rng.permutation(20)[:8].tolist():
                x, y = (np.array([cell % 5, cell // 5]) * 66 + rng.integers(0, 35, 2)).tolist()
                image[y : y + SIDE, x : x + SIDE] = 255
                outline = [x, y, x + SIDE, y, x + SIDE, y + SIDE, x, y + SIDE]
                label = {"bbox": [x, y, SIDE, SIDE], "segmentation": [outline], "category_id": 1}
                labels.append(label | {"id": len(labels) + 1, "image_id": index})
            name = f"{split}{index}.png"
            cv2.imwrite(str(root / split / name), image)
            images.append({"id": index, "file_name": name, "width": WIDTH, "height": HEIGHT})
        content = {"images": images, "annotations": labels, "categories": [{"id": 1, "name": "a"}]}
        (root / split / "_annotations.coco.json").write_text(json.dumps(content))
    return root


def fitted(root, overrides):
    pairs = {"DATASETS.ROOT": str(root)} | overrides
    settings = Settings(TINY, [word for pair in pairs.items() for word in pair])
    return fit_tiles(settings, TrainingData.open(settings.cfg)), settings.cfg.INPUT.TILE


def test_tiles_are_chosen_only_for_objects_that_resizing_makes_too_small(specks, shapes):
    data, tile = fitted(specks, SMALL_INPUT)
    assert (tile.ENABLED, tile.SIDE, data.num_images) == (True, 96, 16)
    data, tile = fitted(specks, SMALL_INPUT | {"INPUT.TILE.ENABLED": False})
    assert (tile.ENABLED, data.num_images) == (False, 2)
    assert pytest.approx(HEIGHT, abs=1) == tile.SIDE
    assert fitted(specks, SMALL_INPUT | {"INPUT.TILE.SIDE": 128})[0].tile == 128
    assert not fitted(specks, {})[0].tile and not fitted(shapes, SMALL_INPUT)[0].tile


@pytest.mark.parametrize("name", ["aquarium", "bccd", "voc5"])
def test_ordinary_datasets_train_on_whole_images(real_data, name):
    assert not fitted(real_data / name, {})[0].tile


def test_the_labels_of_a_window_lie_on_its_objects(specks):
    (split,) = fitted(specks, {})[0].train
    tiles = {"INPUT.TILE.ENABLED": True, "INPUT.TILE.SIDE": 96, "MODEL.MASK_ON": True}
    mapper = TrainingMapper(config(tiles | {"DATASETS.TRAIN": (split.register(),)}), is_train=True)
    np.random.seed(0)
    for record in split.records * 15:
        example = mapper(record)
        labels, drawn = example["instances"], np.zeros((96, 96), bool)
        for left, top, right, bottom in labels.gt_boxes.tensor.round().int().tolist():
            drawn[top:bottom, left:right] = True
        assert (drawn == (example["image"][0] == 255).numpy()).all()
        assert labels.gt_masks.crop_and_resize(labels.gt_boxes.tensor, 7).all()


def test_the_learned_parts_are_fitted_on_windows_too(specks):
    (split,) = fitted(specks, {})[0].train
    cfg = config({"INPUT.TILE.ENABLED": True, "INPUT.TILE.SIDE": 96})
    np.random.seed(0)
    views = random_views(split.records, 8, cfg)
    widths = []
    for cached, seen in FrozenDetector(cfg, seeded_model(cfg), list("abc")).outputs(views, ""):
        boxes = cached.target.gt_boxes.tensor.round().int().tolist()
        widths += [right - left for left, _, right, _ in boxes]
        for left, top, right, bottom in boxes:
            assert (seen.pixels[0, 0, top + 1 : bottom - 1, left + 1 : right - 1] > 1).all()
    assert max(widths) >= 0.7 * SIDE


def test_a_run_says_so_and_its_checkpoint_detects_on_tiles(specks, tmp_path, capsys):
    short = SMALL_INPUT | {"SOLVER.MAX_ITER": 2, "MODEL.REFINER.ENABLED": False}
    assert run("train", "--data", specks, "--output", tmp_path, short) == 0
    assert "Training on windows of 96 pixels" in capsys.readouterr().out
    assert "bbox" in results_in(tmp_path)
    weights = tmp_path / "model_final.pth"
    assert (Detector(weights).tile, Detector(weights, TINY).tile) == (96, 96)
    assert not Detector(weights, tile=False).tile
