"""`Detector` from Python: what it takes, what it gives, and in which order it reads."""

import copy
import threading
import time

import numpy as np
import pytest
import torch
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import Boxes, Instances
from PIL import Image
from support import (
    NARROW,
    PHOTOS,
    assert_same_detections,
    config,
    photo,
    random_boxes,
    seeded_model,
    words,
)

from relation_rcnn import Detector, InputError
from relation_rcnn.checkpoints.format import write_checkpoint
from relation_rcnn.outputs import box_masks
from relation_rcnn.outputs.box_masks import BoxMasks, coco_records
from relation_rcnn.outputs.detections import arrays

MASKS = {"MODEL.MASK_ON": True, "TEST.DETECTIONS_PER_IMAGE": 10}
PANOPTIC = MASKS | {
    "MODEL.META_ARCHITECTURE": "PanopticFPN",
    "MODEL.SEM_SEG_HEAD.CONVS_DIM": 32,
    "MODEL.SEM_SEG_HEAD.NUM_CLASSES": 4,
    "MODEL.PANOPTIC_FPN.COMBINE.INSTANCES_CONFIDENCE_THRESH": 0.1,
}


def test_a_path_a_pillow_image_and_an_array_give_the_same(detector, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    path = tmp_path / "turned.png"
    Image.fromarray(np.rot90(photo("cat")[..., ::-1])).save(path, exif=exif)
    with Image.open(path) as opened:
        expected, *others = detector([photo("cat"), path, opened])
    for output in others:
        assert_same_detections(output["instances"], expected["instances"], 1e-6)


def test_what_is_not_an_image_is_named(detector, tmp_path):
    (tmp_path / "cut.jpg").write_bytes((PHOTOS / "cat.jpg").read_bytes()[:3000])
    with Image.open(PHOTOS / "cat.jpg") as closed:
        pass
    with Image.open(tmp_path / "cut.jpg") as cut:
        for image, cause in (("no.jpg", "no.jpg: missing"), (cut, "cut.jpg"), (closed, "closed")):
            with pytest.raises(InputError, match=cause):
                detector(image)


def test_draw_shows_the_confident_detections_in_the_form_that_it_was_given(detector):
    image = photo("cat")
    output = detector(image)
    found, drawn = output["instances"], detector.draw(image, output)
    assert (image == photo("cat")).all() and (drawn != image).any()
    assert (drawn == detector.draw(image, found[found.scores >= 0.5], 0)).all()
    assert (drawn != detector.draw(image, output, 0)).any()
    from_pillow = detector.draw(Image.fromarray(image[..., ::-1]), output)
    assert (np.asarray(from_pillow)[..., ::-1] == drawn).all()
    with pytest.raises(InputError, match="height and width"):
        detector.draw(image[:50], output)


def test_a_config_in_memory_and_a_threshold(tmp_path):
    cfg = config(MASKS)
    cfg.MODEL.WEIGHTS = str(tmp_path / "m.pth")
    write_checkpoint(tmp_path / "m.pth", seeded_model(cfg).state_dict(), cfg, list("abc"))
    options = {"config_file": cfg, "opts": words(NARROW | MASKS)}  # so that no limit is raised
    everything = Detector(**options)(photo())["instances"]
    found = Detector(**options, threshold=float(everything.scores[3]))(photo())["instances"]
    assert torch.equal(found.pred_masks, everything.pred_masks[:4])
    found.scores *= 2  # they are the caller's to change
    with pytest.raises(InputError, match="from 0 to 1"):
        Detector(**options, threshold=50)


@pytest.mark.parametrize("settings", [MASKS, PANOPTIC], ids=["masks", "panoptic"])
@pytest.mark.parametrize("large", [False, True], ids=["small", "large"])
def test_masks_and_segments_are_the_models_own(settings, large, monkeypatch):
    if large:
        monkeypatch.setattr(box_masks, "MAX_PASTED_BYTES", 1000)
    cfg = config(settings)
    model, image = seeded_model(cfg), photo()[:200, :300]
    detector = Detector.from_model(cfg, copy.deepcopy(model), list("abc"))
    with torch.no_grad():
        (expected,) = model([detector.backend.prepare(image)])
    output = detector(image)
    assert output.keys() == expected.keys()
    assert output["instances"].get_fields().keys() == expected["instances"].get_fields().keys()
    masks, wanted = output["instances"].pred_masks, expected["instances"].pred_masks
    assert isinstance(masks, BoxMasks if large else torch.Tensor)
    assert wanted.any() and (masks.numpy() != wanted.numpy()).mean() < 1e-3
    if settings is PANOPTIC:
        torch.testing.assert_close(output["sem_seg"], expected["sem_seg"], atol=1e-3, rtol=0)
        (ids, segments), (wanted_ids, wanted_segments) = (
            each["panoptic_seg"] for each in (output, expected)
        )
        assert len(segments) == len(wanted_segments) > 0
        assert (ids != wanted_ids).float().mean() < 1e-3


@pytest.mark.parametrize("seed", range(5))
def test_box_masks_act_as_the_pasted_tensor_and_give_its_records(seed, monkeypatch):
    monkeypatch.setattr(arrays, "BAND_PIXELS", 300)
    size, boxes = (60, 70), Boxes(random_boxes(6, seed))
    boxes.tensor[0] = torch.tensor([0, 0, 70, 60])
    boxes.clip(size)
    chances = torch.rand(6, 7, 7, generator=torch.Generator().manual_seed(seed))
    chances[1] = 0
    masks = BoxMasks(chances, boxes.tensor, size)
    whole = masks.pasted()
    for index in (2, -1, slice(1, 3), torch.arange(6) > 2, np.s_[0, 5:9], np.s_[:, 3]):
        assert torch.equal(masks[index], whole[index])
    assert torch.equal(torch.stack(list(masks)), whole) and masks.sum() == whole.sum()
    assert (np.asarray(masks) == whole.numpy()).all()
    assert torch.equal(masks & ~masks, whole & ~whole) and torch.equal(masks == 1, whole)
    fields = {"pred_boxes": boxes, "scores": torch.ones(6), "pred_classes": torch.arange(6)}
    fields["pred_keypoints"] = 60 * chances[:, :, :3]
    lazy, pasted = (Instances(size, pred_masks=each, **fields) for each in (masks, whole))
    assert coco_records(lazy, 1) == coco_records(pasted, 1) == instances_to_coco_json(pasted, 1)


def test_a_stream_reads_a_camera_in_order_and_resizes_beside_the_model(monkeypatch):
    cfg = config()
    detector = Detector.from_model(cfg, seeded_model(cfg), list("abc"))
    detector.backend.batch_size = 8  # as on a GPU
    frames, prepare, threads = iter(range(12)), detector.backend.prepare, set()

    def read(index):
        time.sleep(0.02 * (index % 3 == 0))
        return np.full((40, 40, 3), next(frames), np.uint8)

    def watched(image):
        threads.add(threading.current_thread())
        return prepare(image)

    monkeypatch.setattr(detector.backend, "prepare", watched)
    assert [image[0, 0, 0] for _, image, _ in detector.stream(range(12), read)] == [*range(12)]
    assert threads and threading.current_thread() not in threads
