"""An existing Detectron2 user's path, with none of this project's scripts."""

from detectron2.config import get_cfg
from detectron2.data import build_detection_test_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from support import FPN, NARROW, STOCK, config, photo, save_as_zoo, seeded_model, words

from relation_rcnn import add_relation_config
from relation_rcnn.engine.evaluator import has_compiled_evaluator


def test_register_train_evaluate_predict(shapes, tmp_path):
    for split in ("train", "val"):
        folder = shapes / split
        register_coco_instances(f"own_{split}", {}, folder / "_annotations.coco.json", str(folder))
    stock = seeded_model(config(STOCK | {"MODEL.ROI_HEADS.NUM_CLASSES": 80}))

    cfg = get_cfg()
    add_relation_config(cfg)
    cfg.merge_from_file(FPN)
    cfg.merge_from_list(words(NARROW))
    cfg.MODEL.WEIGHTS = save_as_zoo(stock, tmp_path / "model_final_280758.pkl")
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = 2
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = ("own_train",), ()
    cfg.SOLVER.MAX_ITER, cfg.SOLVER.WARMUP_ITERS, cfg.SOLVER.STEPS = 6, 0, ()
    cfg.OUTPUT_DIR = str(tmp_path)
    trainer = DefaultTrainer(cfg)
    trainer.resume_or_load(resume=False)
    trainer.train()
    assert trainer.model.roi_heads.box_head.relations[0][0].value.weight.abs().sum() > 0

    cfg.MODEL.WEIGHTS = str(tmp_path / "model_final.pth")
    predictor = DefaultPredictor(cfg)
    evaluator = COCOEvaluator("own_val", use_fast_impl=has_compiled_evaluator())
    loader = build_detection_test_loader(cfg, "own_val")
    assert 0 <= inference_on_dataset(predictor.model, loader, evaluator)["bbox"]["AP"] <= 100
    assert set(predictor(photo())["instances"].pred_classes.tolist()) in ({0}, {1}, {0, 1})
