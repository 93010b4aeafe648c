"""Names the splits, keeps held-out images out of training, and makes a validation split."""

import os
import random
import re
from collections.abc import Sequence

from .dataset import Labels, Record, Sample

_SPLIT = re.compile(r"(trainval|train|val|test)(?:ing|id|idation)?[_-]?\d*", re.IGNORECASE)
_HELD_OUT = ("val", "test")
VALIDATION_SHARE = 0.2
MAX_VALIDATION_IMAGES = 5_000


def canonical_split(name: str) -> str:
    """Give "val" for "valid", "Validation" or "val2017", and so on. Other names are kept."""
    match = _SPLIT.fullmatch(name)
    return match[1].lower() if match else name


def is_split(name: str) -> bool:
    return _SPLIT.fullmatch(name) is not None


def split_in(names: Sequence[str]) -> str:
    """The split that a path's parts name, innermost first, or "" for none.

    A part that is a split's name wins over one that only contains it, as obj_train_data does.
    """
    for name in reversed(names):
        if is_split(name):
            return name
    for name in reversed(names):
        words = [word for word in re.split(r"[\W_]+", name) if is_split(word)]
        if {canonical_split(word) for word in words} == {"train", "val"}:
            return "trainval"
        if len(words) == 1:
            return words[0]
    return ""


def arrange(labels: Labels) -> tuple[dict[str, list[Sample]], dict[str, str]]:
    """Group samples by canonical split; also return what the data calls each split."""
    splits: dict[str, list[Sample]] = {}
    names: dict[str, str] = {}
    for name, samples in labels.splits.items():
        split = canonical_split(name)
        splits.setdefault(split, []).extend(samples)
        if names.setdefault(split, name) != name:
            labels.notes.append(f"Merged the split {name} into {names[split]}.")
    for fallback in ("trainval", ""):
        if fallback in splits and "train" not in splits:
            splits["train"], names["train"] = splits.pop(fallback), "train"
    if splits.pop("trainval", None):
        labels.notes.append("Left out trainval, because there is a train split.")
    for sample in splits.pop("", []):
        labels.warn("image in no split (left out)", sample.image)
    splits = {split: _without_repeats(samples, labels) for split, samples in splits.items()}
    if "train" in splits:
        _stop_leaks(splits, labels)
    first = [split for split in ("train", *_HELD_OUT) if split in splits]
    return {split: splits[split] for split in [*first, *sorted(splits)]}, names


def _without_repeats(samples: list[Sample], labels: Labels) -> list[Sample]:
    unique: dict[str, Sample] = {}
    for sample in samples:
        first = unique.setdefault(sample.image, sample)
        if first is sample:
            continue
        if first.boxes == sample.boxes:
            labels.warn("image listed twice (kept once)", sample.image)
        else:
            detail = f"{first.source} and {sample.source} give it different boxes"
            labels.fail("image labelled twice", sample.image, detail)
    return list(unique.values())


def _identity(sample: Sample) -> str:
    """The same for a file and a link to it."""
    try:
        status = os.stat(sample.image)
    except (OSError, ValueError):
        return sample.image
    return f"{status.st_dev}:{status.st_ino}" if status.st_ino else sample.image


def _stop_leaks(splits: dict[str, list[Sample]], labels: Labels) -> None:
    train = {_identity(sample): sample for sample in splits["train"]}
    leaked = set()
    for split in [split for split in splits if split != "train"]:
        shared = train.keys() & map(_identity, splits[split])
        if len(shared) == len(train):
            del splits[split]
            labels.notes.append(f"Left out the split {split}: it holds every training image.")
        elif split in _HELD_OUT:
            leaked |= {train[key].image for key in shared}
        elif shared:
            labels.notes.append(f"The split {split} shares {len(shared):,} images with train.")
    for image in sorted(leaked):
        labels.warn("image in both train and a held-out split (left out of train)", image)
    splits["train"] = [sample for sample in splits["train"] if sample.image not in leaked]


def hold_out(records: list[Record], seed: int) -> tuple[list[Record], list[Record]]:
    """Cut a validation split from `records`. Both parts get boxes, or nothing is cut."""
    share = min(VALIDATION_SHARE, MAX_VALIDATION_IMAGES / max(len(records), 1))
    labelled = sorted(record["file_name"] for record in records if record["annotations"])
    empty = sorted(record["file_name"] for record in records if not record["annotations"])
    if len(labelled) < 2:
        return records, []
    generator = random.Random(seed)
    chosen = {
        *generator.sample(labelled, max(1, round(share * len(labelled)))),
        *generator.sample(empty, round(share * len(empty))),
    }
    return (
        [record for record in records if record["file_name"] not in chosen],
        [record for record in records if record["file_name"] in chosen],
    )
