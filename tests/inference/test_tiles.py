"""Large images: each object comes out once and whole, wherever the tiles' seams fall."""

import json
import tracemalloc

import cv2
import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from support import ROOT, STOCK, assert_same_detections, config, photo, seeded_model

from benchmarks.timing import peak_cpu_bytes
from relation_rcnn import Detector, InputError, evaluate
from relation_rcnn.inference.tiles import agreement, spool
from relation_rcnn.inference.tiles.close_ups import close_ups
from relation_rcnn.layers.boxes import pairwise_iou
from relation_rcnn.outputs.box_masks import BoxMasks

STORED = ROOT / "tests/checkpoints/format_1"
SHAPES = {"MODEL.MASK_ON": True, "MODEL.KEYPOINT_ON": True, "TEST.DETECTIONS_PER_IMAGE": 4}


def white_blobs(inputs):
    """A flawless model, which also takes the part of an object that a tile shows for an object."""
    outputs = []
    for item in inputs:
        size = item["height"], item["width"]
        pixels = cv2.resize(item["image"][0].numpy().astype(np.uint8), size[::-1])
        _, labels, stats, centres = cv2.connectedComponentsWithStats(np.uint8(pixels > 150))
        boxes, masks = torch.zeros(len(stats) - 1, 4), torch.zeros(len(stats) - 1, 28, 28)
        for index, (x, y, width, height, _) in enumerate(stats[1:].tolist()):
            boxes[index] = torch.tensor([x, y, x + width, y + height])
            mask = np.float32(labels[y : y + height, x : x + width] == index + 1)
            masks[index] = torch.from_numpy(cv2.resize(mask, (28, 28)))
        found = Instances(size, pred_boxes=Boxes(boxes), pred_masks=BoxMasks(masks, boxes, size))
        found.scores, found.pred_classes = torch.full([len(boxes)], 0.9), boxes[:, 0].long() * 0
        found.pred_keypoints = torch.tensor(np.pad(centres[1:], [(0, 0), (0, 1)]))[:, None]
        outputs.append({"instances": found})
    return outputs


def discs(seed):
    """Discs that do not touch, from a tenth of a tile to more than two, and their boxes."""
    rng = np.random.default_rng(seed)
    size = rng.integers(300, 420), rng.integers(300, 600)
    image, placed = np.zeros((*size, 3), np.uint8), []
    for radius in [110, 50, 30, *rng.integers(5, 24, 30).tolist()]:
        y, x = (int(rng.integers(radius, side - radius)) for side in size)
        if all(np.hypot(x - a, y - b) > radius + other + 14 for a, b, other in placed):
            placed.append((x, y, radius))
            cv2.circle(image, (x, y), radius, (255, 255, 255), -1)
    return image, torch.tensor([[x - r, y - r, x + r + 1.0, y + r + 1] for x, y, r in placed])


@pytest.mark.parametrize("name", ["NMS", "SoftNMS"])
def test_every_object_comes_out_once_and_whole(name, monkeypatch):
    cfg = config({"MODEL.POSTPROCESSOR.NAME": name})
    detector = Detector.from_model(cfg, seeded_model(cfg), list("abc"), threshold=0.5, tile=True)
    monkeypatch.setattr(detector.backend, "detect", white_blobs)
    monkeypatch.setattr(agreement, "REGION", 16)
    for seed in range(4):
        image, boxes = discs(seed)
        found = detector(image)["instances"]
        overlap, order = pairwise_iou(boxes, found.pred_boxes.tensor).max(dim=1)
        assert len(found) == len(boxes) and overlap.min() > 0.9
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        assert (found.pred_keypoints[order, 0, :2] - centres).abs().max() < 5
        covered = found.pred_masks.sum(dim=0).numpy()
        assert covered.max() == 1 and (covered != image[..., 0] // 255).mean() < 0.02
    assert not len(detector(image * 0)["instances"].pred_masks)


def test_an_object_is_seen_again_large_but_no_larger_than_in_training(monkeypatch):
    def detect(inputs):
        widths.extend(int((item["image"][0] > 150).any(dim=0).sum()) for item in inputs)
        return white_blobs(inputs)

    for side, trained, expected in [(24, 128, 32), (24, 108, 27), (100, 96, 74)]:
        cfg, widths = config(STOCK | {"INPUT.MIN_SIZE_TRAIN": (trained,)}), []
        detector = Detector.from_model(cfg, seeded_model(cfg), list("abc"), tile=True)
        monkeypatch.setattr(detector.backend, "detect", detect)
        image = np.zeros((200, 200, 3), np.uint8)
        image[60 : 60 + side, 40 : 40 + side] = 255
        assert len(detector(image)["instances"]) == 1
        assert widths[-1] == pytest.approx(expected, abs=1.5)


def test_a_crowd_shares_its_close_ups():
    starts = torch.rand(5000, 2, generator=torch.Generator().manual_seed(0)) * 370
    boxes = torch.cat([starts, starts + torch.linspace(5, 30, 5000)[:, None]], dim=1)
    found = Instances((400, 400), pred_boxes=Boxes(boxes), scores=torch.ones(5000))
    windows = torch.tensor(close_ups(found, tile=130, zoom=1.3))
    inside = (boxes[:, None, :2] >= windows[:, :2]) & (boxes[:, None, 2:] <= windows[:, 2:])
    assert inside.all(dim=2).any(dim=1).all() and len(windows) < 6 * (400 / 100) ** 2
    assert not close_ups(found, tile=130, zoom=1)


def test_the_features_of_all_windows_are_never_in_memory_at_once(monkeypatch):
    def detect(inputs):
        outputs = white_blobs(inputs)
        for found in (output["instances"] for output in outputs):
            found.features = torch.ones(len(found), 2**14)
            sizes.append(found.features.nbytes)
        return outputs

    def run():
        tracemalloc.start()  # it sees what NumPy and Python allocate, but not PyTorch
        try:
            assert len(detector(image)["instances"]) == 64
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()

    cfg, sizes, peaks = config({"MODEL.POSTPROCESSOR.NAME": "NMS"}), [], []
    detector = Detector.from_model(cfg, seeded_model(cfg), list("abc"), threshold=0.5, tile=True)
    monkeypatch.setattr(detector.backend, "detect", detect)
    monkeypatch.setattr(agreement, "REGION", 16)
    monkeypatch.setattr(spool, "IN_MEMORY", 2**16)
    image = np.tile(np.pad(np.full((16, 16), 255, np.uint8), 12), (8, 8))
    peaks.append(peak_cpu_bytes(run))
    assert max(peaks) < sum(sizes) / 2


@pytest.mark.parametrize("in_memory", [1, 200, 2**20])
def test_a_spool_gives_back_its_rows_from_memory_and_from_a_file(in_memory, monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY", in_memory)
    generator = torch.Generator().manual_seed(0)
    table = {"a": torch.randn(40, 3, 2, generator=generator).bfloat16(), "b": torch.arange(40)}
    with spool.Spool() as rows:
        rows.append({"b": table["b"][:0]})  # a window with no detections may lack some fields
        for part in torch.arange(40).split([1, 0, 20, 19]):
            rows.append({name: values[part] for name, values in table.items()})
            assert torch.equal(rows.read(["a"], part)["a"], table["a"][part])
        for index in (None, torch.randint(40, [60], generator=generator)):
            expected = {name: v if index is None else v[index] for name, v in table.items()}
            torch.testing.assert_close(rows.read("abc", index), expected, rtol=0, atol=0)


def test_eval_scores_a_whole_crowd_on_the_tiles_of_an_onnx_file(tmp_path, capsys):
    cv2.imwrite(str(tmp_path / "a.png"), cv2.imread(str(STORED / "data/0.png")).repeat(2, axis=1))
    content = json.loads((STORED / "data/labels.json").read_text())
    content["images"] = [{"id": 0, "file_name": "a.png", "width": 192, "height": 96}]
    label = {"image_id": 0, "category_id": content["categories"][0]["id"]}
    content["annotations"] = [label | {"id": x, "bbox": [x, 9, 20, 20]} for x in range(1, 151)]
    (tmp_path / "labels.json").write_text(json.dumps(content))
    results = evaluate(
        weights=STORED / "model.onnx", data=tmp_path, tile=True, output=tmp_path / "out"
    )
    assert results["coverage"]["max_detections"] >= 150
    assert "fixed limit" not in "".join(capsys.readouterr())


@pytest.mark.parametrize("model", ["model.pth", "model.onnx"])
def test_tiles_find_what_shrinking_loses_and_a_hint_says_so(model, caplog):
    photos = [cv2.imread(str(STORED / f"data/{index}.png")) for index in range(12)]
    image = np.vstack([np.hstack(photos[row : row + 4]) for row in (0, 4, 8)])[:, 5:]
    image = np.pad(image, [(13, 0), (0, 0), (0, 0)], "edge")
    plain, tiled = (Detector(STORED / model, threshold=0.35, tile=tile) for tile in (None, True))
    objects = torch.cat(
        [
            output["instances"].pred_boxes.tensor.cpu()
            + torch.tensor([96 * x - 5, 96 * y + 13] * 2)
            for (y, x), output in zip(np.ndindex(3, 4), plain(photos))
        ]
    )
    found = tiled(image)["instances"].pred_boxes.tensor.cpu()
    assert (pairwise_iou(objects, found).amax(dim=1) > 0.5).sum() > 0.85 * len(objects)
    assert len(found) < 1.2 * len(objects)
    assert_same_detections(tiled(photos[0])["instances"], plain(photos[0])["instances"], 1e-6)
    assert "--tile" not in caplog.text
    assert len(plain([image, image])[0]["instances"]) < len(objects) / 2
    assert caplog.text.count("--tile") == 1


@pytest.mark.parametrize(
    "settings",
    [
        SHAPES,
        SHAPES | STOCK,
        {"MODEL.MASK_ON": True, "MODEL.META_ARCHITECTURE": "PanopticFPN"}
        | {"MODEL.SEM_SEG_HEAD.CONVS_DIM": 32, "TEST.DETECTIONS_PER_IMAGE": 4},
    ],
    ids=["relation", "stock", "panoptic"],
)
def test_masks_and_keypoints_stay_with_their_boxes(settings):
    cfg = config(settings)
    detector = Detector.from_model(cfg, seeded_model(cfg), list("abc"), tile=64)
    output = detector(photo()[:50, :120])  # lower than a tile
    found = output["instances"]
    boxes = found.pred_boxes.tensor
    assert found.pred_masks.shape == (len(found), 50, 120) and found.pred_masks.any()
    assert (boxes[:, 2:] <= torch.tensor([120, 50])).all()
    assert found.scores.tolist() == sorted(found.scores.tolist(), reverse=True)
    for index, box in enumerate(boxes):
        points = found.pred_masks[index].nonzero().flip(1)
        if cfg.MODEL.KEYPOINT_ON:
            points = torch.cat([points, found.pred_keypoints[index, :, :2]])
        slack = 1 + (box[2:] - box[:2]) / 2
        assert ((points > box[:2] - slack) & (points < box[2:] + slack)).all()
    if "sem_seg" in output:
        assert output["panoptic_seg"][0].shape == output["sem_seg"].shape[1:] == (50, 120)


@pytest.mark.parametrize("tile", [-5, 8, 2.5, "big"])
def test_a_side_that_makes_no_sense_is_refused(tile):
    with pytest.raises(InputError, match="side"):
        Detector(STORED / "model.pth", tile=tile)
