"""The splits that a run trains and validates on."""

from dataclasses import dataclass

from detectron2.config import CfgNode

from ..data.named_splits import Datasets, Photos, Split, photos_in, respelled


@dataclass(frozen=True)
class TrainingData:
    """
    Attributes:
        train: the training splits, which all index `class_names`.
        validation: the validation splits, each with its own classes.
        photos: those of `train`, and those that the starting weights were trained on.
    """

    train: list[Split]
    validation: list[Split]
    photos: Photos = frozenset()

    @classmethod
    def open(cls, cfg: CfgNode, datasets: Datasets | None = None) -> "TrainingData":
        """Read and check what `cfg.DATASETS` names, unless that is open already as `datasets`."""
        datasets = datasets or Datasets(cfg)
        train, validation = datasets.train(), datasets.test()
        names: list[str] = []
        for split in train:
            names = list(dict.fromkeys(names + respelled(split.classes, names)))
        photos = datasets.trained | photos_in(train)
        return cls([split.with_classes(names) for split in train], validation, photos)

    @property
    def class_names(self) -> list[str]:
        return self.train[0].classes

    @property
    def num_images(self) -> int:
        return sum(len(split.records) for split in self.train)
