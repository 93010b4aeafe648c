"""What the names in `cfg.DATASETS` mean: registered datasets, COCO JSON files, or splits."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from ..errors import InputError
from .dataset import Dataset, reindex
from .loading import load_dataset
from .registration import register_records
from .splits import canonical_split

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    label: str
    records: list[dict[str, Any]]
    classes: list[str]
    categories: list[str]  # the classes of a stock model trained on it
    keypoint_names: list[str] | None = None
    catalog_name: str | None = None  # set if the user or Detectron2 registered it

    @property
    def objects(self) -> list[dict[str, Any]]:
        return [box for record in self.records for box in record["annotations"]]

    @property
    def most_objects(self) -> int:
        """In one image."""
        return max((len(record["annotations"]) for record in self.records), default=0)

    def has(self, field: str) -> bool:
        """Whether its objects are labelled with this field, such as "segmentation"."""
        return all(field in box for box in self.objects if not box.get("iscrowd"))

    def with_classes(self, classes: list[str]) -> "Split":
        if classes == self.classes:
            return self
        records = reindex(self.records, self.classes, classes)
        return replace(self, records=records, classes=classes, catalog_name=None)

    def register(self) -> str:
        return self.catalog_name or register_records(
            self.records, self.classes, label=self.label, keypoint_names=self.keypoint_names
        )


class Datasets:
    """The data that a config names. Reading it runs the whole check."""

    def __init__(self, cfg: CfgNode) -> None:
        self._cfg = cfg
        self._root = self._load(cfg.DATASETS.ROOT) if cfg.DATASETS.ROOT else None

    def train(self, *, boxes_only: bool = False) -> list[Split]:
        splits = self._splits(self._cfg.DATASETS.TRAIN, "train")
        if not splits:
            raise InputError("No training data: pass --data DIR, or set DATASETS.TRAIN.")
        if not any(split.objects for split in splits):
            raise InputError(f"The training data ({splits[0].label}) has no labelled objects.")
        for key, field in (("MASK_ON", "segmentation"), ("KEYPOINT_ON", "keypoints")):
            lacking = [split.label for split in splits if not split.has(field)]
            if self._cfg.MODEL[key] and lacking and not boxes_only:
                raise InputError(
                    f"MODEL.{key} is set, but objects in {lacking[0]} have no {field}."
                )
        return splits

    def test(self, name: str | None = None) -> list[Split]:
        return [self._split(name)] if name else self._splits(self._cfg.DATASETS.TEST, "val")

    def to_score(self, name: str | None = None) -> list[Split]:
        """As `test`, but never empty: a dataset of one split is scored on that."""
        splits = self.test(name)
        if not splits and self._root and len(self._root.splits) == 1:
            splits = self.test(*self._root.splits)
        if not splits:
            raise InputError("No data to score on: pass --data DIR, and --split if it has no val.")
        return splits

    def _splits(self, names: tuple[str, ...], default: str) -> list[Split]:
        if self._root:  # a base config's registered names give way to the folder
            names = tuple(name for name in names if name not in DatasetCatalog)
            if not names and (default in self._root.splits or default == "train"):
                names = (default,)
        return [self._split(name) for name in names]

    def _split(self, name: str) -> Split:
        if self._root and not name.lower().endswith(".json"):
            if canonical_split(name) not in self._root.splits:
                splits = ", ".join(self._root.splits)
                raise InputError(f"{self._root.root} has no split {name!r}. It has: {splits}.")
            return _split_of(self._root, canonical_split(name))
        if name in DatasetCatalog:
            return _registered(name)
        if Path(name).is_file():
            dataset = self._load(name)
            return _split_of(dataset, next(iter(dataset.splits)))
        raise InputError(f"The dataset {name!r} is neither registered nor a COCO JSON file.")

    def _load(self, path: str) -> Dataset:
        cfg = self._cfg
        dataset = load_dataset(path, cfg.DATASETS.FORMAT or None, keypoints=cfg.MODEL.KEYPOINT_ON)
        for note in dataset.notes:
            logger.info(note)
        if dataset.defects:
            logger.info("`relation-rcnn check` lists each defect with its file.")
        return dataset


def _split_of(dataset: Dataset, name: str) -> Split:
    label = f"{Path(dataset.root).name}/{name}"
    records = dataset.splits[name]
    return Split(label, records, dataset.classes, dataset.categories, dataset.keypoint_names)


def _registered(name: str) -> Split:
    try:
        records = DatasetCatalog.get(name)
    except OSError as error:
        raise InputError(
            f"The dataset {name} is not here ({error}). Pass --data DIR for your own data, "
            "or set DETECTRON2_DATASETS to the folder that holds Detectron2's."
        ) from None
    metadata = MetadataCatalog.get(name)
    if not metadata.get("thing_classes"):
        raise InputError(f"The dataset {name} is registered without thing_classes.")
    classes = list(metadata.thing_classes)
    return Split(name, records, classes, classes, metadata.get("keypoint_names"), name)
