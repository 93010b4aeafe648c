#!/usr/bin/env python
"""Train or evaluate Relation R-CNN, with Detectron2's flags and logs.

Copy this script and change `Trainer` to train in your own way.
"""

import sys
from typing import Any

import relation_rcnn
from relation_rcnn.cli.script import main


class Trainer(relation_rcnn.Trainer):
    """Each method here gives the default. The base class has more, for the model and the loader."""

    @classmethod
    def build_mapper(cls, cfg: Any) -> Any:
        """For example, `DatasetMapper(cfg, is_train=True, augmentations=[...])`."""
        return super().build_mapper(cfg)

    @classmethod
    def build_optimizer(cls, cfg: Any, model: Any) -> Any:
        """For example, `torch.optim.Adam(model.parameters(), cfg.SOLVER.BASE_LR)`."""
        return super().build_optimizer(cfg, model)

    def build_evaluator(self, cfg: Any, dataset_name: str) -> Any:
        """For example, `COCOEvaluator(dataset_name)`. It scores each validation in training."""
        return super().build_evaluator(cfg, dataset_name)

    def build_hooks(self) -> list[Any]:
        """For example, `[*super().build_hooks(), YourHook()]`."""
        return super().build_hooks()


if __name__ == "__main__":
    sys.exit(main(Trainer))
