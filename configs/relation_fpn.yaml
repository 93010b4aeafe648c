# The model zoo's Faster R-CNN R50-FPN with every part on, and a short fine-tuning schedule.
_BASE_: base_fpn.yaml
MODEL:
  ROI_HEADS:
    NAME: RelationROIHeads
    FILTER_PROPOSALS: True
  ROI_BOX_HEAD:
    NAME: RelationBoxHead
  RELATION:
    CONTRAST: True
  REFINER:
    ENABLED: True
  POSTPROCESSOR:
    NAME: LearnedNMS
  RPN:
    PRE_NMS_TOPK_TRAIN: 1000  # as in testing, so that the head relates the same kind of proposals
    POST_NMS_TOPK_TRAIN: 512  # the loss takes no more, and relations cost the square of this
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: False
SOLVER:
  IMS_PER_BATCH: 4
  BASE_LR: 0.005
  WARMUP_ITERS: 200
  STEPS: (3500, 4500)
  MAX_ITER: 5000
  CHECKPOINT_PERIOD: 1000
  POSTPROCESSOR_LR_FACTOR: 10.0
  MAX_GRAD_NORM: 10.0
  PATIENCE: 4
SEED: 0
