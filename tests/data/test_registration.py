import json

import pytest
import torch
from builders import CLASSES, TRAIN, build, coco_document, write
from detectron2.config import get_cfg
from detectron2.data import DatasetCatalog, DatasetMapper, MetadataCatalog
from detectron2.evaluation import COCOEvaluator
from detectron2.structures import BitMasks

from relation_rcnn.data import load_dataset
from relation_rcnn.data.keypoints import PERSON_KEYPOINTS
from relation_rcnn.data.registration import register_records


def mapper_for(name, masks_and_keypoints=False):
    cfg = get_cfg()
    cfg.DATASETS.TRAIN = (name,)
    cfg.MODEL.MASK_ON = cfg.MODEL.KEYPOINT_ON = masks_and_keypoints
    cfg.INPUT.MASK_FORMAT = "bitmask"
    return DatasetMapper(cfg, is_train=True, augmentations=[])


def evaluate_the_truth(name, mapper, records=None):
    """Score, as detections, the targets that the stock mapper makes."""
    evaluator = COCOEvaluator(name)
    evaluator.reset()
    for record in records or DatasetCatalog.get(name):
        found = mapper(record)["instances"]
        for key, value in list(found.get_fields().items()):
            is_tensor = key == "gt_keypoints" or isinstance(value, BitMasks)
            found.set(key.replace("gt_", "pred_"), value.tensor if is_tensor else value)
        found.scores = torch.ones(len(found))
        evaluator.process([record], [{"instances": found}])
    return {task: scores["AP"] for task, scores in evaluator.evaluate().items()}


def test_masks_keypoints_and_crowds(tmp_path):
    build(tmp_path, "coco")
    document = coco_document(TRAIN)
    for annotation in document["annotations"]:
        x, y, width, height = annotation["bbox"]
        annotation["segmentation"] = [[x, y, x + width, y, x, y + height]]
        annotation["keypoints"] = [x + 1, y + 2, 2] * 17
    document["annotations"][2].update(
        iscrowd=1, segmentation={"size": [32, 64], "counts": [0, 8, 2040]}
    )
    document["categories"][0]["keypoints"] = PERSON_KEYPOINTS
    write(tmp_path / "annotations/person_keypoints_train.json", json.dumps(document))
    assert not load_dataset(tmp_path).keypoint_names
    dataset = load_dataset(tmp_path / "annotations/person_keypoints_train.json")
    assert load_dataset(tmp_path, keypoints=True).keypoint_names == list(PERSON_KEYPOINTS)
    records = dataset.splits["train"]
    assert dataset.has_masks
    assert records[0]["annotations"][0]["keypoints"][:3] == [9.5, 6.5, 2]
    name = register_records(records, CLASSES, label="pose", keypoint_names=dataset.keypoint_names)
    scores = evaluate_the_truth(name, mapper_for(name, True))
    assert scores == pytest.approx({"bbox": 100, "segm": 100, "keypoints": 100})
    metadata = MetadataCatalog.get(name)
    assert len(metadata.keypoint_flip_map) == 8 and metadata.keypoint_connection_rules
    assert ("left_eye", "right_eye") in metadata.keypoint_flip_map


def test_one_label_serves_different_data(tmp_path):
    splits = load_dataset(build(tmp_path, "yolo")).splits
    names = [
        register_records(records, CLASSES, label="pets")
        for records in (splits["train"], splits["train"] + splits["val"])
    ]
    assert [len(DatasetCatalog.get(name)) for name in names] == [2, 4]
    for name in names:
        assert evaluate_the_truth(name, mapper_for(name)) == pytest.approx({"bbox": 100})


def test_a_split_with_no_boxes(tmp_path):
    records = load_dataset(build(tmp_path, "voc")).splits["train"]
    name = register_records([{**r, "annotations": []} for r in records], CLASSES, label="empty")
    assert str(evaluate_the_truth(name, mapper_for(name), records)["bbox"]) == "nan"
