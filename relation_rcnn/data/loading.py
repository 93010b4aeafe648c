"""From a path to a checked dataset: choose the reader, read, check and split."""

import os
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Any

from ..errors import InputError
from .dataset import Dataset, Labels, Record
from .formats import FORMATS, reader_of
from .formats.class_names import merge_spellings
from .formats.passed_over import report_passed_over
from .formats.second_format import add_other_formats
from .formats.tree import Tree, fold, suffix
from .formats.yolo_config import YAML_SUFFIXES
from .records import check_split, settle_keypoints, settle_masks
from .sides import flip_pairs
from .splits import HOLD_OUT_RULES, VALIDATION_SHARE, arrange, is_split

_DEFECTS_IN_AN_ERROR = 20
_LONGEST_CHECK = timedelta(days=1)  # that other processes wait for


def load_dataset(
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    seed: int = 0,
    keypoints: bool = False,
    hold_out: str = "stable",
) -> Dataset:
    """Read and check a dataset, or raise an `InputError` that lists its fatal defects.

    Args:
        path: a dataset's folder, a YOLO data.yaml, or one COCO JSON file, which is left unsplit.
        format: "coco", "yolo", "voc" or "labelme"; by default the first that the folder holds.
        seed: chooses the validation images where the data has none.
        keypoints: prefer COCO's person_keypoints_*.json to its instances_*.json.
        hold_out: how to make a validation split where the data has none. "stable" gives each
            photo a side of its own, "shuffled" is the split of a format 1 run, and "none" makes
            no split.
    """
    dataset = inspect_dataset(path, format, seed=seed, keypoints=keypoints, hold_out=hold_out)
    fatal = [defect for defect in dataset.defects if defect.fatal]
    if fatal:
        lines = [f"  {defect}" for defect in fatal[:_DEFECTS_IN_AN_ERROR]]
        if len(fatal) > len(lines):
            lines.append(f"  and {len(fatal) - len(lines):,} more: `relation-rcnn check` lists all")
        title = f"the dataset has fatal defects. {dataset.notes[0]}"
        raise InputError("\n".join([title, *lines]))
    return dataset


def load_dataset_together(path: str, format: str | None = None, **options: Any) -> Dataset:
    """As `load_dataset`, for all of a run's processes to call at once.

    The first process of each machine reads and checks the data, and sends the others its result.
    """
    import torch.distributed as dist  # `check` needs neither PyTorch nor Detectron2
    from detectron2.utils import comm

    if comm._LOCAL_PROCESS_GROUP is None or comm.get_local_size() == 1:
        return load_dataset(path, format, **options)
    group, _ = dist.new_subgroups(comm.get_local_size(), timeout=_LONGEST_CHECK, backend="gloo")
    result: list[Any] = [None]
    if comm.get_local_rank() == 0:
        try:
            result[0] = load_dataset(path, format, **options)
        except OSError as error:
            result[0] = error
        except InputError as error:
            result[0] = InputError(str(error))  # a subclass may not survive pickling
    dist.broadcast_object_list(result, comm.get_rank() - comm.get_local_rank(), group)
    if isinstance(result[0], Exception):
        raise result[0]
    return result[0]


def inspect_dataset(
    path: str | os.PathLike[str],
    format: str | None = None,
    *,
    seed: int = 0,
    keypoints: bool = False,
    hold_out: str = "stable",
) -> Dataset:
    """As `load_dataset`, but fatal defects are returned in `Dataset.defects`, not raised."""
    if hold_out not in HOLD_OUT_RULES:
        raise InputError(f"unknown hold_out {hold_out!r}: choose from {', '.join(HOLD_OUT_RULES)}")
    path = os.path.abspath(os.path.expanduser(path))
    tree, format, files, note = _choose(path, format)
    labels = reader_of(format).read(tree, files, keypoints)
    whole = suffix(path) != ".json" or os.path.isdir(path)
    if whole and not any(defect.fatal for defect in labels.defects):
        add_other_formats(tree, labels, format)
        report_passed_over(tree, labels, os.path.isdir(path))
    merge_spellings(labels)
    samples, names = arrange(labels)
    splits = {split: check_split(samples.pop(split), labels) for split in list(samples)}
    records = [record for split in splits.values() for record in split]
    has_masks, keypoint_names = settle_masks(records, labels), settle_keypoints(records, labels)
    has_own_val = "val" in splits
    if not any(defect.fatal for defect in labels.defects):
        choose = HOLD_OUT_RULES[hold_out]
        if choose and whole and "train" in splits and not has_own_val:
            splits = _with_validation(splits, choose(splits["train"], seed), labels)
        _check_coverage(path, splits, names, labels, whole)
    harmless = Counter(defect.kind for defect in labels.defects if not defect.fatal)
    return Dataset(
        root=Path(tree.root),
        format=format,
        classes=labels.classes,
        categories=labels.categories,
        splits=splits,
        has_masks=has_masks,
        keypoint_names=keypoint_names,
        notes=[note, *labels.notes, *(f"{count:,} x {kind}" for kind, count in harmless.items())],
        source_names={split: names.get(split, split) for split in splits},
        defects=labels.defects,
        held_out="val" in splits and not has_own_val,
        keypoint_flips=flip_pairs(keypoint_names, labels.flip_indices),
    )


def _choose(path: str, format: str | None) -> tuple[Tree, str, list[str], str]:
    """The dataset's files, its format, that reader's label files, and a note on the choice."""
    if format not in (None, *FORMATS):
        raise InputError(f"unknown format {format!r}: choose from {', '.join(FORMATS)}")
    if not os.path.exists(path):
        raise InputError(f"{path} does not exist")
    if os.path.isdir(path):
        tree = Tree(path)
        found = {name: reader_of(name).find(tree) for name in ([format] if format else FORMATS)}
    else:
        own = {".json": "coco", **dict.fromkeys(YAML_SUFFIXES, "yolo")}.get(suffix(path))
        if own is None:
            raise InputError(f"{path} is not a folder, a COCO JSON file or a YOLO data.yaml")
        if format not in (None, own):
            raise InputError(
                f"{path} is {reader_of(own).TITLE}, but the format asked for is {format}"
            )
        above, name = os.path.split(os.path.dirname(path))
        nested = own == "coco" and (fold(name) == "annotations" or is_split(name))
        tree, found = Tree(above if nested else os.path.dirname(path)), {own: [path]}
    present = [name for name, files in found.items() if files]
    if not present:
        wanted = " or ".join(reader_of(name).TITLE for name in found)
        raise InputError(f"found no {wanted} labels in {path}")
    format, *others = present
    note = f"Read {path} as {reader_of(format).TITLE}."
    for other in others:
        note += f" It also holds {reader_of(other).TITLE}: --format {other} takes that."
    return tree, format, found[format], note


def _check_coverage(
    path: str, splits: dict[str, list[Record]], names: dict[str, str], labels: Labels, whole: bool
) -> None:
    """Report splits with nothing in them, and classes that training would never see."""
    used = {
        split: {a["category_id"] for record in records for a in record["annotations"]}
        for split, records in splits.items()
    }
    if not any(splits.values()):
        labels.fail("no images", path, "found none that the labels refer to")
    elif whole and "train" in splits and not used["train"]:
        labels.fail("no boxes", path, "the training split has none")
    elif whole and "train" in splits and not _can_train(splits["train"]):
        detail = "all in the training split are marked iscrowd, ignore or difficult"
        labels.fail("no boxes to train on", path, detail)
    elif "train" in splits:
        unseen = sorted(set().union(*used.values()) - used["train"])
        if unseen:
            listed = ", ".join(labels.classes[index] for index in unseen)
            labels.notes.append(f"These classes have boxes, but none in train: {listed}.")
    elif whole:
        labels.notes.append("There is no train split: this data can only be evaluated.")
    labels.notes += [f"The split {names.get(s, s)} has no boxes." for s in splits if not used[s]]


def _can_train(records: list[Record]) -> bool:
    return any(not a["iscrowd"] for record in records for a in record["annotations"])


def _with_validation(
    splits: dict[str, list[Record]], chosen: set[str], labels: Labels
) -> dict[str, list[Record]]:
    """Move the chosen training images to "val", unless that leaves nothing to train on."""
    train = [record for record in splits["train"] if record["file_name"] not in chosen]
    if not chosen or not _can_train(train):
        outcome = f"by that chance none of these {len(train):,} images is"
        if chosen:
            outcome = f"that would take every box here. With more photos, {len(chosen):,} of those "
            outcome += "trained on now will be held out"
        labels.notes.append(
            f"There is no validation split. Each photo has a {VALIDATION_SHARE:.0%} chance of "
            f"being held out as one, and {outcome}."
        )
        return splits
    val = [record for record in splits.pop("train") if record["file_name"] in chosen]
    labels.notes.append(
        f"There is no validation split, so {len(val):,} of the {len(train) + len(val):,} "
        "training images were held out as one."
    )
    return {"train": train, "val": val, **splits}
