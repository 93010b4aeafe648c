"""Names the splits, keeps held-out images out of training, and makes a validation split."""

import hashlib
import os
import random
import re
import unicodedata
from collections.abc import Sequence

from ..errors import InputError
from .dataset import Labels, Record, Sample

_SPLIT = re.compile(r"(trainval|train|val|test)(?:ing|id|idation)?[_-]?\d*", re.IGNORECASE)
_HELD_OUT = ("val", "test")
VALIDATION_SHARE = 0.2
_MAX_SHUFFLED_IMAGES = 5_000
# Roboflow exports each augmented copy of photo.jpg as photo_jpg.rf.<32 hex digits>.jpg.
_ROBOFLOW_COPY = re.compile(r"(.+?)(?:_jpe?g|_png)*[._-]rf[._-][0-9a-f]{32}", re.IGNORECASE)
_VIDEO_FRAME = re.compile(r"(.+\.frame-)\d{6,}\.\w+$")  # as `frame_name` makes it
_COMPRESSED = (b"\xff\xd8", b"\x89P")  # how JPEG and PNG files start
_END_BYTES = 8192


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
    if "train" in splits and len(splits) > 1:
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
    try:
        return photo_key(sample.image)
    except (InputError, ValueError):  # the check will name the file
        return sample.image


def _stop_leaks(splits: dict[str, list[Sample]], labels: Labels) -> None:
    """Leave held-out photos out of train, be they the same files, links or copies."""
    keys = {sample.image: _identity(sample) for split in splits.values() for sample in split}
    train = {keys[sample.image]: sample for sample in splits["train"]}
    held_out: list[str] = []
    for split in [split for split in splits if split != "train"]:
        own = {keys[sample.image]: sample for sample in splits[split]}
        if all(key in own and own[key].boxes == sample.boxes for key, sample in train.items()):
            del splits[split]
            labels.notes.append(f"Left out the split {split}: it holds every training image.")
        elif split in _HELD_OUT:
            held_out += [sample.image for sample in splits[split]]
        elif shared := train.keys() & own.keys():
            labels.notes.append(f"The split {split} shares {len(shared):,} images with train.")
    leaked = {keys[image] for image in held_out}
    rest = [sample for sample in splits["train"] if keys[sample.image] not in leaked]
    if any(not box.crowd for sample in rest for box in sample.boxes):
        for image in sorted(s.image for s in splits["train"] if keys[s.image] in leaked):
            labels.warn("image in both train and a held-out split (left out of train)", image)
        splits["train"] = rest
    kept = {original_of(s.image) or keys[s.image]: s.image for s in splits["train"]}
    for image in held_out:
        if copy := kept.get(original_of(image) or keys[image]):
            labels.warn("held-out image with a copy in train (kept; it inflates AP)", image, copy)


def frame_name(video: str, number: int) -> str:
    """The name, with no suffix, that keeps a video's frames on one side of an automatic split."""
    return f"{video}.frame-{number:06d}"


def original_of(file_name: str) -> str | None:
    """A key that Roboflow's variants of one photo, or the frames of one video, share; else None.

    It comes from the original's name, so it means nothing outside the file's own dataset.
    """
    name = os.path.basename(file_name)
    copy = _ROBOFLOW_COPY.match(name) or _VIDEO_FRAME.match(name)
    return _digest(os.fsencode(unicodedata.normalize("NFC", copy[1]))) if copy else None


def photo_key(file_name: str) -> str:
    """Sixteen hex digits that are the same for copies of one photo, wherever they are stored.

    A JPEG or PNG file is known by its length and its two ends, which any change to the picture
    reaches, and any other file by all of its bytes.
    """
    try:
        with open(file_name, "rb") as file:
            size, start = os.fstat(file.fileno()).st_size, file.read(_END_BYTES)
            if start.startswith(_COMPRESSED) and size > 2 * _END_BYTES:
                file.seek(size - _END_BYTES)
            return _digest(b"%d:%b%b" % (size, start, file.read()))
    except OSError as error:
        raise InputError(f"{file_name} cannot be read ({error.strerror})") from None


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def choose_stable(records: list[Record], seed: int) -> set[str]:
    """The files to hold out. Each one's side depends on its own photo and on nothing else."""

    def draw(file_name: str) -> float:
        key = original_of(file_name) or photo_key(file_name)
        return int(_digest(f"{seed}:{key}".encode()), 16) / 16**16

    return {r["file_name"] for r in records if draw(r["file_name"]) < VALIDATION_SHARE}


def choose_shuffled(records: list[Record], seed: int) -> set[str]:
    """The files that a run of format 1 held out. Adding an image draws them all afresh."""
    share = min(VALIDATION_SHARE, _MAX_SHUFFLED_IMAGES / max(len(records), 1))
    labelled = sorted(record["file_name"] for record in records if record["annotations"])
    empty = sorted(record["file_name"] for record in records if not record["annotations"])
    if len(labelled) < 2:
        return set()
    generator = random.Random(seed)
    return {
        *generator.sample(labelled, max(1, round(share * len(labelled)))),
        *generator.sample(empty, round(share * len(empty))),
    }


HOLD_OUT_RULES = {"stable": choose_stable, "shuffled": choose_shuffled, "none": None}
