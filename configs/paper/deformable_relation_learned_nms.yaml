_BASE_: deformable_relation.yaml
MODEL:
  POSTPROCESSOR:
    NAME: LearnedNMS
