"""An existing Detectron2 user's path, with none of this project's scripts."""

import cv2
from detectron2.config import get_cfg
from detectron2.data import build_detection_test_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from support import SMALL_INPUT, TINY, words

from relation_rcnn import add_relation_config
from relation_rcnn.evaluation.evaluator import has_compiled_evaluator


def test_register_train_evaluate_predict(shapes, tmp_path):
    for split in ("train", "val"):
        folder = shapes / split
        register_coco_instances(f"own_{split}", {}, folder / "_annotations.coco.json", str(folder))

    cfg = get_cfg()
    add_relation_config(cfg)
    cfg.merge_from_file(TINY)
    cfg.merge_from_list(words(SMALL_INPUT | {"MODEL.DEVICE": "cpu", "SOLVER.BASE_LR": 0.001}))
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = 2
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = ("own_train",), ()
    cfg.SOLVER.MAX_ITER, cfg.SOLVER.WARMUP_ITERS, cfg.SOLVER.STEPS = 50, 5, ()
    cfg.OUTPUT_DIR = str(tmp_path)
    trainer = DefaultTrainer(cfg)
    trainer.resume_or_load(resume=False)
    value = trainer.model.roi_heads.box_head.relations[0][0].value.weight
    before = value.clone()
    trainer.train()
    assert not value.equal(before)

    cfg.MODEL.WEIGHTS = str(tmp_path / "model_final.pth")
    predictor = DefaultPredictor(cfg)
    evaluator = COCOEvaluator("own_val", use_fast_impl=has_compiled_evaluator())
    loader = build_detection_test_loader(cfg, "own_val")
    assert inference_on_dataset(predictor.model, loader, evaluator)["bbox"]["AP50"] > 50
    found = predictor(cv2.imread(str(shapes / "val/val0.png")))["instances"]
    assert set(found.pred_classes.tolist()) == {0, 1}
