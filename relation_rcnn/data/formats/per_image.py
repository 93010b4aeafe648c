"""What VOC and LabelMe share: one label file for each image, and splits by list or by folder."""

import os
import re
from dataclasses import replace

from ..dataset import Labels, Sample
from ..images import IMAGE_SUFFIXES
from ..limits import MAX_INDEX_BYTES
from ..parsing import read_lines
from ..splits import canonical_split, is_split, split_in
from .tree import Tree, fold, parts, stem, suffix

_LABEL_FOLDERS = ("annotations", "annotation", "annots", "labels", "xml", "xmls", "json", "jsons")
_IMAGE_FOLDERS = ("JPEGImages", "images", "imgs", "img", "")


def image_folders(tree: Tree, files: list[str]) -> dict[str, list[str]]:
    """For each folder of label files, where its images may be, in order of preference."""
    places = {}
    for folder in set(map(os.path.dirname, files)):
        below = filter(None, (tree.find(folder, parts(name)) for name in _IMAGE_FOLDERS))
        mirrors = tree.counterparts(folder, _LABEL_FOLDERS, _IMAGE_FOLDERS)
        places[folder] = list(dict.fromkeys([folder, *mirrors, *below]))
    return places


def find_image(tree: Tree, path: str, written: str, folders: list[str]) -> str:
    """The label file's own name counts first: the name in it goes stale when files are renamed."""
    name = (parts(written) or [stem(path)])[-1]
    for folder in folders:
        if same := tree.listing(folder).images_by_stem.get(fold(stem(path))):
            return next((image for image in same if suffix(image) == suffix(name)), same[0])
    for folder in folders:
        if image := tree.locate(folder, written or name):
            return image
    folder = next((folder for folder in folders if tree.listing(folder).images), folders[0])
    return os.path.join(folder, name)


def add_samples(tree: Tree, samples: list[Sample], labels: Labels) -> None:
    """Put samples in their splits, with the unlabelled images beside them as background."""
    read = {sample.source for sample in samples}
    unread = {fold(stem(defect.file)) for defect in labels.defects if defect.file not in read}
    labelled = {sample.image for sample in samples}
    background = [
        Sample(image, image)
        for folder in sorted({os.path.dirname(image) for image in labelled})
        for image in tree.listing(folder).images
        if image not in labelled and fold(stem(image)) not in unread
    ]
    for split, sample in _assign(tree, samples + background, unread, labels):
        labels.add(split, sample)
        if sample.source == sample.image:
            labels.warn("image with no label file (kept as background)", sample.image)


def _split_lists(tree: Tree) -> list[tuple[str, str]]:
    """Each list of a split's images, with the folder whose images it may name."""
    lists = []
    for folder in tree.folders:
        base, sets, rest = "/".join(map(fold, tree.relative(folder))).partition("imagesets")
        if sets and rest in ("", "/main"):
            top = os.path.join(tree.root, *tree.relative(folder)[: base.count("/")])
        elif not sets and base in ("", "splits"):
            top = tree.root
        else:
            continue
        texts = [path for path in tree.listing(folder).files if suffix(path) == ".txt"]
        found = [path for path in texts if is_split(stem(path))]
        if any(canonical_split(stem(path)) == "train" for path in found):
            found = [path for path in found if canonical_split(stem(path)) != "trainval"]
        lists += [(path, top + os.sep) for path in found]
    return lists


def _assign(
    tree: Tree, samples: list[Sample], unread: set[str], labels: Labels
) -> list[tuple[str, Sample]]:
    """Give each sample its split, by the lists where there are any and else by its folder."""
    lists = _split_lists(tree)
    if not lists:
        folders = {os.path.dirname(sample.source) for sample in samples}
        splits = {folder: split_in(tree.relative(folder)) for folder in folders}
        return [(splits[os.path.dirname(sample.source)], sample) for sample in samples]
    by_stem: dict[str, list[Sample]] = {}
    for sample in samples:
        by_stem.setdefault(fold(stem(sample.source)), []).append(sample)
    assigned = []
    for path, top in lists:
        with labels.reading(path):
            for index, line in read_lines(path, MAX_INDEX_BYTES):
                names = [fold(line)] if fold(line) in by_stem else _listed_name(line)
                found = [s for s in by_stem.get(names[-1], []) if s.source.startswith(top)]
                if len(found) > 1:  # the same name in several folders: the line must say which
                    tail = os.sep + os.path.join(*names)
                    found = [s for s in found if fold(os.path.splitext(s.source)[0]).endswith(tail)]
                if len(found) == 1:
                    assigned.append((stem(path), replace(found[0])))
                elif names[-1] not in unread:
                    detail = f"line {index}: {line} does not name exactly one image"
                    labels.fail("missing image", path, detail)
    listed = {sample.source for _, sample in assigned}
    # Where the lists hold out images but name none to train on, the rest is for training.
    has_train = any(canonical_split(stem(path)).startswith("train") for path, _ in lists)
    for sample in samples:
        if sample.source not in listed and sample.source != sample.image:
            if has_train:
                labels.warn("image in no split (left out)", sample.source)
            else:
                assigned.append(("", sample))
    return assigned


def _listed_name(line: str) -> list[str]:
    """The folded parts of an entry, which may be an id, a path, or "image.jpg labels.xml"."""
    suffixes = "|".join(map(re.escape, (*IMAGE_SUFFIXES, ".xml", ".json")))
    return parts(re.sub(rf"({suffixes})(\s.*)?$|\s+-?[01]$", "", fold(line))) or [line]
