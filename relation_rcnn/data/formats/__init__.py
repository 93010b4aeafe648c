"""One reader for each dataset format. To add a format, write its module and list it here.

A reader has a `TITLE` for messages, and two functions. `find(tree)` returns the files that show a
folder to be in its format, and `read(tree, files, keypoints)` returns their `Labels`.
`data/records.py` then checks those.
"""

from importlib import import_module
from types import ModuleType

FORMATS = ("coco", "yolo", "voc", "labelme")  # in order of preference
SAVED_FORMATS = ("coco", "yolo", "voc")  # those that `data/saving` also writes


def reader_of(format: str) -> ModuleType:
    """A format's module. It is imported only now, so that the formats' names cost nothing."""
    return import_module(f".{format}", __name__)
