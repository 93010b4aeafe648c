"""The splits that a run trains and validates on."""

from dataclasses import dataclass

from detectron2.config import CfgNode

from ..data.named_splits import Datasets, Split


@dataclass(frozen=True)
class TrainingData:
    """
    Attributes:
        train: the training splits, which all index `class_names`.
        validation: the validation splits, each with its own classes.
    """

    train: list[Split]
    validation: list[Split]

    @classmethod
    def open(cls, cfg: CfgNode) -> "TrainingData":
        """Read and check what `cfg.DATASETS` names."""
        datasets = Datasets(cfg)
        train, validation = datasets.train(), datasets.test()
        names = list(dict.fromkeys(name for split in train for name in split.classes))
        return cls([split.with_classes(names) for split in train], validation)

    @property
    def class_names(self) -> list[str]:
        return self.train[0].classes

    @property
    def num_images(self) -> int:
        return sum(len(split.records) for split in self.train)
