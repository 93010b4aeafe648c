_BASE_: fpn_relation.yaml
MODEL:
  POSTPROCESSOR:
    NAME: LearnedNMS
