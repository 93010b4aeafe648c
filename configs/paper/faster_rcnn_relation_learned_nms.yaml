_BASE_: faster_rcnn_relation.yaml
MODEL:
  POSTPROCESSOR:
    NAME: LearnedNMS
