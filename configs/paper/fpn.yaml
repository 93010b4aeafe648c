# The FPN baseline. Its RPN trains jointly, where the paper's proposals were precomputed.
_BASE_: [../base_fpn.yaml, base.yaml]
MODEL:
  RPN:
    PRE_NMS_TOPK_TRAIN: 1000
  POSTPROCESSOR:
    LEARNED_NMS:
      CANDIDATES_PER_CLASS: 150
      CANDIDATE_THRESH: 0.05
INPUT:
  MIN_SIZE_TRAIN: (800,)
SOLVER:
  BASE_LR: 0.005
