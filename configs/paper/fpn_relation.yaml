_BASE_: fpn.yaml
MODEL:
  ROI_BOX_HEAD:
    NAME: RelationBoxHead
