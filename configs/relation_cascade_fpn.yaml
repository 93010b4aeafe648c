# The zoo's cascade has a mask head. For boxes alone, set MODEL.MASK_ON to False.
_BASE_: relation_fpn.yaml
MODEL:
  WEIGHTS: "detectron2://Misc/cascade_mask_rcnn_R_50_FPN_3x/144998488/model_final_480dd8.pkl"
  MASK_ON: True
  ROI_HEADS:
    NAME: RelationCascadeROIHeads
  ROI_BOX_HEAD:
    CLS_AGNOSTIC_BBOX_REG: True
