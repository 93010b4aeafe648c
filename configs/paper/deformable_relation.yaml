_BASE_: deformable.yaml
MODEL:
  ROI_BOX_HEAD:
    NAME: RelationBoxHead
