"""relation_fpn.yaml as a LazyConfig. train_net.py runs it, as does Detectron2's lazy trainer."""

import detectron2.data.transforms as T
import torch
from detectron2.config import LazyCall as L
from detectron2.data import (
    DatasetMapper,
    build_detection_test_loader,
    build_detection_train_loader,
    get_detection_dataset_dicts,
)
from detectron2.evaluation import COCOEvaluator
from detectron2.layers import ShapeSpec
from detectron2.modeling import FPN, GeneralizedRCNN, ResNet
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.backbone import BasicStem
from detectron2.modeling.backbone.fpn import LastLevelMaxPool
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN, StandardRPNHead
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.solver import WarmupParamScheduler, get_default_optimizer_params
from fvcore.common.param_scheduler import MultiStepParamScheduler
from omegaconf import OmegaConf

from relation_rcnn.modeling import LearnedNMS, RelationBoxHead, RelationROIHeads

STAGES = ["res2", "res3", "res4", "res5"]
STRIDES = {"p2": 4, "p3": 8, "p4": 16, "p5": 32, "p6": 64}

roi_heads = L(RelationROIHeads)(
    box_head=L(RelationBoxHead)(
        input_shape=L(ShapeSpec)(channels=256, height=7, width=7),
        conv_dims=[],
        fc_dims=[1024, 1024],
        num_modules=[1, 1],
        contrast=True,
    ),
    postprocessor=L(LearnedNMS)(feature_dim=1024),
    box_predictor=L(FastRCNNOutputLayers)(
        input_shape=1024,
        num_classes="${..num_classes}",
        box2box_transform=L(Box2BoxTransform)(weights=(10, 10, 5, 5)),
        test_score_thresh=0.05,
        test_topk_per_image=100,
    ),
    box_in_features=list(STRIDES)[:4],
    box_pooler=L(ROIPooler)(
        output_size=7,
        scales=[1 / stride for stride in list(STRIDES.values())[:4]],
        sampling_ratio=0,
        pooler_type="ROIAlignV2",
    ),
    num_classes=80,
    proposal_matcher=L(Matcher)(thresholds=[0.5], labels=[0, 1]),
    batch_size_per_image=512,
    positive_fraction=0.25,
)
rpn = L(RPN)(
    in_features=list(STRIDES),
    head=L(StandardRPNHead)(in_channels=256, num_anchors=3),
    anchor_generator=L(DefaultAnchorGenerator)(
        sizes=[[8 * stride] for stride in STRIDES.values()],
        aspect_ratios=[0.5, 1.0, 2.0],
        strides=list(STRIDES.values()),
        offset=0.0,
    ),
    anchor_matcher=L(Matcher)(
        thresholds=[0.3, 0.7], labels=[0, -1, 1], allow_low_quality_matches=True
    ),
    box2box_transform=L(Box2BoxTransform)(weights=(1, 1, 1, 1)),
    batch_size_per_image=256,
    positive_fraction=0.5,
    pre_nms_topk=(1000, 1000),
    post_nms_topk=(512, 1000),
)
resnet = L(ResNet)(
    stem=L(BasicStem)(norm="FrozenBN"),
    stages=L(ResNet.make_default_stages)(depth=50, stride_in_1x1=True, norm="FrozenBN"),
    out_features=STAGES,
    freeze_at=2,
)
model = L(GeneralizedRCNN)(
    backbone=L(FPN)(
        bottom_up=resnet, in_features=STAGES, out_channels=256, top_block=L(LastLevelMaxPool)()
    ),
    proposal_generator=rpn,
    roi_heads=roi_heads,
    pixel_mean=[103.53, 116.28, 123.675],
    pixel_std=[1.0, 1.0, 1.0],
    input_format="BGR",
)
del roi_heads, rpn, resnet

dataloader = OmegaConf.create()
dataloader.train = L(build_detection_train_loader)(
    dataset=L(get_detection_dataset_dicts)(names="coco_2017_train"),
    mapper=L(DatasetMapper)(
        is_train=True,
        augmentations=[
            L(T.ResizeShortestEdge)(short_edge_length=(640, 800), max_size=1333),
            L(T.RandomFlip)(),
        ],
        image_format="BGR",
    ),
    total_batch_size=4,
    num_workers=2,
)
dataloader.test = L(build_detection_test_loader)(
    dataset=L(get_detection_dataset_dicts)(names="coco_2017_val", filter_empty=False),
    mapper=L(DatasetMapper)(
        is_train=False,
        augmentations=[L(T.ResizeShortestEdge)(short_edge_length=800, max_size=1333)],
        image_format="BGR",
    ),
)
dataloader.evaluator = L(COCOEvaluator)(dataset_name="${..test.dataset.names}")

optimizer = L(torch.optim.SGD)(
    params=L(get_default_optimizer_params)(weight_decay_norm=0.0),
    lr=0.005,
    momentum=0.9,
    weight_decay=1e-4,
)
lr_multiplier = L(WarmupParamScheduler)(
    scheduler=L(MultiStepParamScheduler)(values=[1.0, 0.1, 0.01], milestones=[70, 90, 100]),
    warmup_factor=0.001,
    warmup_length=0.04,
)
train = {
    "init_checkpoint": "detectron2://COCO-Detection/faster_rcnn_R_50_FPN_3x/137849458/"
    "model_final_280758.pkl",
    "output_dir": "./output",
    "device": "cuda" if torch.cuda.is_available() else "cpu",
    "max_iter": 5000,
    "eval_period": 1000,
    "log_period": 20,
    "checkpointer": {"period": 1000},
    "amp": {"enabled": False},
    "ddp": {"broadcast_buffers": False},
}
