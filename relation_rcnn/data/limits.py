"""The most that a dataset may hold. docs/datasets.md states the same numbers."""

from ..errors import InputError

MAX_PIXELS = 150_000_000
MAX_BOXES_PER_IMAGE = 50_000
MAX_CLASSES = 100_000
MAX_FILES = 10_000_000
MAX_KEYPOINTS = 1_000
MAX_YAML_ALIASES = 20

MAX_YAML_BYTES = 2**20
MAX_LABEL_BYTES = 32 * 2**20  # the labels of one image
MAX_LABELME_BYTES = 2**30  # these may hold their image too
MAX_INDEX_BYTES = 8 * 2**30  # a file that covers a split: COCO JSON, or a list of images


def enforce(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise InputError(f"{count:,} {what}, above the limit of {limit:,}")
