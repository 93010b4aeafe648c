_BASE_: faster_rcnn.yaml
MODEL:
  ROI_BOX_HEAD:
    NAME: RelationBoxHead
