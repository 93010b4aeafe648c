# The baseline with deformable convolutions in res5. Detectron2 has no deformable RoI pooling.
_BASE_: faster_rcnn.yaml
MODEL:
  RESNETS:
    DEFORM_ON_PER_STAGE: [False, False, False, True]
    DEFORM_NUM_GROUPS: 4
