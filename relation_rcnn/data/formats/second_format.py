"""Finds the labels of images that have none in the dataset's format, but have some in another."""

import os

from ...errors import InputError
from ..dataset import Labels
from . import FORMATS, reader_of
from .class_names import class_key
from .tree import Tree, fold, stem, suffix


def add_other_formats(tree: Tree, labels: Labels, format: str) -> None:
    """Give each image that would be background the boxes that another format has for it."""
    for reader in (reader_of(name) for name in FORMATS if name != format):
        bare = {s.image for split in labels.splits.values() for s in split if s.source == s.image}
        try:
            if not bare or not (files := reader.find(tree)):
                continue
            other = reader.read(tree, files)
        except InputError:  # these files are no dataset
            continue
        stems = {fold(stem(image)) for image in bare}
        labels.defects += [
            defect
            for defect in other.defects
            if defect.kind == "bad labels" and fold(stem(defect.file)) in stems
            if suffix(defect.file) != ".txt"  # which may as well be a caption
        ]
        found = {s.image: s for split in other.splits.values() for s in split if s.boxes}
        found = {image: found[image] for image in sorted(bare & found.keys())}
        labels.defects = [d for d in labels.defects if d.fatal or d.file not in found]
        known = set(map(class_key, labels.classes))
        for image, sample in found.items():
            name = os.path.basename(image)
            new = sorted({box.name for box in sample.boxes if class_key(box.name) not in known})
            if any(box.keypoints for box in sample.boxes):
                new += ["keypoints"] * (other.keypoint_names != labels.keypoint_names)
            if new:
                own = reader_of(format).TITLE
                detail = f"it gives {name} {', '.join(new)}, which the {own} labels lack"
                labels.fail("labels in a second format", sample.source, f"{detail}; convert it")
            else:
                labels.warn("labels in a second format (read too)", sample.source, name)
        for split in labels.splits.values():
            split[:] = [found.get(sample.image, sample) for sample in split]
