# The baseline with deformable convolutions in res5, and deformable RoI pooling.
_BASE_: faster_rcnn.yaml
MODEL:
  RESNETS:
    DEFORM_ON_PER_STAGE: [False, False, False, True]
    DEFORM_NUM_GROUPS: 4
  ROI_BOX_HEAD:
    DEFORMABLE_POOLING: True
    POOLER_TYPE: ROIAlignV2
    POOLER_SAMPLING_RATIO: 4
