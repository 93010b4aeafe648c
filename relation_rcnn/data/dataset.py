"""A dataset as the readers find it (`Labels`), and once it is checked (`Dataset`)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError

Record = dict[str, Any]
XYWH_ABS = 1  # the value of Detectron2's BoxMode.XYWH_ABS


@dataclass(frozen=True, slots=True)
class Defect:
    """A fault in one file. A harmless one is worked around, as `kind` says."""

    kind: str
    file: str
    detail: str = ""
    fatal: bool = False

    def __str__(self) -> str:
        return ": ".join(part for part in (self.file, self.kind, self.detail) if part)


@dataclass(slots=True)
class Box:
    """One object, in the coordinates of its `Sample`."""

    name: str
    xywh: list[float]
    crowd: bool = False
    area: float | None = None
    segmentation: list[list[float]] | dict[str, Any] | None = None
    keypoints: list[float] | None = None


@dataclass(slots=True)
class Sample:
    """One image and its labels. The image has not been opened yet."""

    image: str
    source: str  # the file that labels the image
    boxes: list[Box] = field(default_factory=list)
    size: tuple[int, int] | None = None  # width and height, as the labels state them
    image_id: int | None = None
    source_id: Any = None  # the id as a COCO file spells it
    normalized: bool = False  # coordinates are fractions of the image, not pixels


@dataclass
class Labels:
    """What a reader returns. Splits keep the data's own names; "" is no split."""

    splits: dict[str, list[Sample]] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    categories: list[str] = field(default_factory=list)
    category_ids: dict[str, dict[str, Any]] = field(default_factory=dict)  # by COCO file and name
    keypoint_names: list[str] = field(default_factory=list)
    flip_indices: list[int] = field(default_factory=list)  # what mirroring makes of each keypoint
    notes: list[str] = field(default_factory=list)
    defects: list[Defect] = field(default_factory=list)

    def add(self, split: str, sample: Sample) -> None:
        self.splits.setdefault(split, []).append(sample)

    def warn(self, kind: str, file: str, detail: str = "") -> None:
        self.defects.append(Defect(kind, file, detail))

    def fail(self, kind: str, file: str, detail: str = "") -> None:
        self.defects.append(Defect(kind, file, detail, fatal=True))

    @contextmanager
    def reading(self, file: str, place: str = "") -> Iterator[None]:
        """Record an `InputError` as a fatal defect of `file`, so that the check can go on."""
        try:
            yield
        except InputError as error:
            self.fail("bad labels", file, f"{place}: {error}" if place else str(error))


@dataclass
class Dataset:
    """A checked dataset, as Detectron2's standard records."""

    root: Path
    format: str
    classes: list[str]
    """The names that each annotation's `category_id` indexes."""
    categories: list[str]
    """The classes of stock weights trained on this data: every category, sorted by id."""
    splits: dict[str, list[Record]]
    """Records by canonical split name: "train", "val", "test" or the data's own."""
    has_masks: bool = False
    keypoint_names: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What the user should be told: the format taken, a split made, defects dropped."""
    source_names: dict[str, str] = field(default_factory=dict)
    """What the data calls each of `splits`, such as "valid" for "val"."""
    defects: list[Defect] = field(default_factory=list)
    held_out: bool = False
    """Whether "val" was cut from the training images, because the data has none of its own."""
    keypoint_flips: list[tuple[str, str]] = field(default_factory=list)
    """The keypoints that swap in a mirror, by YOLO's flip_idx or else by their names. One that
    flip_idx leaves in place is paired with itself, so an empty list means that nothing is known."""


def reindex(
    records: Sequence[Record], classes: Sequence[str], target_classes: Sequence[str]
) -> list[Record]:
    """Copy records so that they index `target_classes`, dropping boxes of any other class.

    A name that `target_classes` repeats takes its last place: Roboflow's parent category,
    which may share its name with a real class, comes first.
    """
    target = {name: index for index, name in enumerate(target_classes)}
    new_ids = {index: target[name] for index, name in enumerate(classes) if name in target}
    return [
        {
            **record,
            "annotations": [
                {**annotation, "category_id": new_ids[annotation["category_id"]]}
                for annotation in record["annotations"]
                if annotation["category_id"] in new_ids
            ],
        }
        for record in records
    ]
