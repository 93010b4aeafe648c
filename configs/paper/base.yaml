# What the paper's three detectors share. The learned NMS settings undo this project's additions.
VERSION: 2
MODEL:
  WEIGHTS: "detectron2://ImageNetPretrained/MSRA/R-101.pkl"
  RESNETS:
    DEPTH: 101
  ROI_HEADS:
    NAME: RelationROIHeads
    SCORE_THRESH_TEST: 0.001
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    POOLER_RESOLUTION: 7
    POOLER_TYPE: ROIPool
    CLS_AGNOSTIC_BBOX_REG: True
    SMOOTH_L1_BETA: 1.0
  RELATION:
    LOSS_SAMPLING: ohem
    LOCAL_START: False
    NORMALIZE: False
  POSTPROCESSOR:
    NAME: SoftNMS
    SOFT_NMS:
      SIGMA: 0.6
    LEARNED_NMS:
      DIM: 128
      NUM_RELATIONS: 16
      KEY_DIM: 64
      GEOMETRY: relative
      RANK: rank
      SAFE_START: False
      POSITIVE_WEIGHT: 4.0
      LOSS_WEIGHT: 1.0
      CALIBRATE: False
INPUT:
  MAX_SIZE_TRAIN: 1000
  MAX_SIZE_TEST: 1000
DATASETS:
  TRAIN: ("coco_2017_train",)
  TEST: ("coco_2017_val",)
SOLVER:
  IMS_PER_BATCH: 4
  WEIGHT_DECAY: 0.0005
  # 8 epochs of the 117,266 images with objects, cut at 5.33
  STEPS: (156257,)
  MAX_ITER: 234532
