"""What the names in `cfg.DATASETS` mean: registered datasets, COCO JSON files, or splits."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from ..errors import InputError
from .dataset import Dataset, Labels, Record, reindex
from .formats.class_names import respelled
from .formats.registered import check_sizes, has_own_json, read_registered
from .loading import load_dataset_together
from .records import settle_keypoints
from .registration import register_records
from .sides import flip_pairs
from .splits import canonical_split, original_of, photo_key

logger = logging.getLogger(__name__)

Photos = frozenset[str]  # as `photo_key` names them
# Among a model's photos, this key says that some were inferred. It passes to all made from it.
INFERRED = "0" * 16


@dataclass(frozen=True)
class Split:
    """Records with their classes. Whatever their source, their boxes are `XYWH_ABS`."""

    label: str
    records: list[dict[str, Any]]
    classes: list[str]
    categories: list[str]  # the classes of a stock model trained on it
    keypoint_names: list[str] | None = None
    catalog_name: str | None = None  # set if the user or Detectron2 registered it
    keypoint_flips: Sequence[tuple[str, str]] = ()  # the keypoints that mirroring swaps
    left_out: int = 0  # the images taken out of it, because the model was trained on them
    images_checked: bool = True  # a registered dataset's are not opened when it is read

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

    def lacks(self, classes: list[str]) -> list[int]:
        """The indices of those of `classes` that it does not label."""
        names = respelled(classes, self.classes)
        return [index for index, name in enumerate(names) if name not in self.classes]

    def with_classes(self, classes: list[str]) -> "Split":
        """The split with these classes, matched as `respelled` does, and no box of any other."""
        if classes == self.classes:
            return self
        own, matched = set(self.classes), zip(self.classes, respelled(self.classes, classes))
        names = [old if new in own else new for old, new in matched]  # its own classes stay apart
        records = reindex(self.records, names, classes)
        return replace(self, records=records, classes=classes, catalog_name=None)

    def for_scoring(self) -> "Split":
        """The split, such that `register` gives a dataset whose `json_file` holds its labels."""
        if not self.images_checked:
            check_sizes(self.label, self.records)
        if self.catalog_name and not has_own_json(self.catalog_name, self.records):
            return replace(self, catalog_name=None)
        return self

    def register(self) -> str:
        """Its name in the catalogue. A user's mapper gets the records as they were registered."""
        return self.catalog_name or register_records(
            self.records,
            self.classes,
            label=self.label,
            keypoint_names=self.keypoint_names,
            keypoint_flips=self.keypoint_flips,
        )


class Datasets:
    """The data that a config names. Reading it runs the whole check.

    Attributes:
        trained: the photos that the model was trained on. No automatic split holds them out.
    """

    def __init__(self, cfg: CfgNode, trained: Photos = frozenset()) -> None:
        self._cfg, self.trained = cfg, trained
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

    def restore_split(self) -> None:
        """For weights of format 1, hold out again all that their own automatic split held out."""
        if self._root and self._root.held_out and INFERRED in self.trained:
            self._hold_out_untrained(self._root)

    def to_score(self, name: str | None = None) -> list[Split]:
        """As `test`, but never empty: a dataset of one split is scored on that.

        Data with no validation split of its own is scored on all that the model was not trained on.
        """
        self.restore_split()
        root = self._root
        named = name or any(name not in DatasetCatalog for name in self._cfg.DATASETS.TEST)
        has_val = root and "val" in root.splits and not root.held_out
        if root and "train" in root.splits and not (named or has_val):
            return [self._untrained_part(root)]
        splits = self.test(name)
        if not splits and self._root and len(self._root.splits) == 1:
            splits = self.test(*self._root.splits)
        if not splits:
            raise InputError(
                "No data to score on: pass --data DIR, and --split if it has no val. For a dataset "
                "that your own module registers, name that with --import, or imports= in Python."
            )
        return splits

    def _untrained_part(self, dataset: Dataset) -> Split:
        """All of the images, if the model was trained on none of them or on every one."""
        every = _undivided(dataset)
        records = self._untrained(every) or every
        split = replace(_split_of(dataset, "train"), label=dataset.root.name, records=records)
        if len(records) < len(every):
            message = "Scoring %d of the %d images: the model was trained on the others."
            logger.info(message, len(records), len(every))
            return replace(split, label=f"{split.label}/val", left_out=len(every) - len(records))
        logger.info("Scoring all %d images, with none held out.", len(records))
        return split

    def _untrained(self, records: list[Record], *, variants: bool = True) -> list[Record]:
        """Those that the model has not seen; with `variants`, nor any of their variants here."""
        if not self.trained:
            return records
        files = [record["file_name"] for record in records]
        groups = [(original_of(file) if variants else None) or file for file in files]
        seen = {group for group, file in zip(groups, files) if photo_key(file) in self.trained}
        return [record for record, group in zip(records, groups) if group not in seen]

    def _hold_out_untrained(self, dataset: Dataset) -> None:
        """Give a model of format 1 its own split again, if it was trained on some of the data."""
        every = _undivided(dataset)
        if len(untrained := self._untrained(every, variants=False)) < len(every):
            _hold_out(dataset, untrained)

    def _keep_trained_out_of_val(self, dataset: Dataset) -> None:
        drawn = dataset.splits["val"]
        untrained = {record["file_name"] for record in self._untrained(_undivided(dataset))}
        kept = [record for record in drawn if record["file_name"] in untrained]
        _hold_out(dataset, kept)
        if self._cfg.DATASETS.HOLD_OUT == "shuffled" or (INFERRED in self.trained and not kept):
            self._hold_out_untrained(dataset)
        if (val := dataset.splits.get("val", [])) != drawn:
            dataset.notes.append(f"So that the model has seen none, {len(val):,} are held out.")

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
        raise InputError(
            f"The dataset {name!r} is neither registered nor a COCO JSON file. If your own code "
            "registers it, name that module with --import, or imports= in Python. For a dataset's "
            "folder, pass --data."
        )

    def _load(self, path: str) -> Dataset:
        cfg = self._cfg
        dataset = load_dataset_together(
            path,
            cfg.DATASETS.FORMAT or None,
            keypoints=cfg.MODEL.KEYPOINT_ON,
            hold_out=cfg.DATASETS.HOLD_OUT,
        )
        if dataset.held_out:
            self._keep_trained_out_of_val(dataset)
        for note in dataset.notes:
            logger.info(note)
        if dataset.defects:
            logger.info("`relation-rcnn check` lists each defect with its file.")
        return dataset


def _undivided(dataset: Dataset) -> list[Record]:
    records = dataset.splits["train"] + dataset.splits.get("val", [])
    return sorted(records, key=lambda record: record["file_name"])


def _hold_out(dataset: Dataset, val: list[Record]) -> None:
    """Make these records the automatic validation split, and train on the others."""
    files = {record["file_name"] for record in val}
    train = [record for record in _undivided(dataset) if record["file_name"] not in files]
    dataset.splits.update(train=train, val=val)
    if not val:
        del dataset.splits["val"]


def photos_of(records: Iterable[Record]) -> Photos:
    """The records' photos. One that is no local file, as a user's own mapper may read, has none."""
    files = (record.get("file_name", "") for record in records)
    return frozenset(photo_key(file) for file in files if os.path.isfile(file))


def photos_in(splits: Iterable[Split]) -> Photos:
    return photos_of(record for split in splits for record in split.records)


def _split_of(dataset: Dataset, name: str) -> Split:
    label = f"{Path(dataset.root).name}/{name}"
    records = dataset.splits[name]
    names = dataset.classes, dataset.categories, dataset.keypoint_names
    return Split(label, records, *names, keypoint_flips=dataset.keypoint_flips)


def _registered(name: str) -> Split:
    records, mappable = read_registered(name)
    metadata = MetadataCatalog.get(name)
    classes = list(metadata.thing_classes)
    if ids := metadata.get("thing_dataset_id_to_contiguous_id"):
        category_ids = {classes[index]: own for own, index in ids.items()}
        records = [record | {"category_ids": category_ids} for record in records]
    labels = Labels(keypoint_names=list(metadata.get("keypoint_names") or ()))
    keypoints = settle_keypoints(records, labels) or None
    if labels.defects:
        raise InputError(f"The dataset {name} cannot be read: {labels.defects[0]}.")
    flips = metadata.get("keypoint_flip_map")
    if keypoints and (flips is None or not labels.keypoint_names):
        mappable, flips = False, flip_pairs(keypoints)
    own_name = name if mappable else None
    split = Split(name, records, classes, classes, keypoints, own_name, flips or ())
    return replace(split, images_checked=False)
