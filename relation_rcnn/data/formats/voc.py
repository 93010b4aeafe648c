"""Reads Pascal VOC XML: the devkit's layout, CVAT's and Roboflow's, or files beside the images."""

import codecs
import os
import re
from dataclasses import replace
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from ...errors import InputError
from ..dataset import Box, Labels, Sample
from ..images import IMAGE_SUFFIXES
from ..limits import MAX_BOXES_PER_IMAGE, MAX_INDEX_BYTES, enforce
from ..parsing import class_name, flag, number, read_bytes, read_lines, stated_size
from ..splits import canonical_split, is_split, split_in
from .tree import Tree, fold, parts, stem, suffix

_LABEL_FOLDERS = ("annotations", "annotation", "annots", "labels", "xml", "xmls")
_IMAGE_FOLDERS = ("JPEGImages", "images", "imgs", "img", "")


def find(tree: Tree) -> list[str]:
    return tree.with_suffix(".xml")


def read(tree: Tree, files: list[str], keypoints: bool = False) -> Labels:
    labels = Labels()
    places = {folder: _image_folders(tree, folder) for folder in set(map(os.path.dirname, files))}
    samples = []
    for path in files:
        with labels.reading(path):
            document = _parse(path)
            if document.tag == "annotation":
                samples.append(_sample(tree, path, document, places[os.path.dirname(path)]))
            else:
                labels.warn("XML that is not Pascal VOC (left out)", path, f"<{document.tag}>")
    if not samples and not any(defect.fatal for defect in labels.defects):
        labels.fail("not Pascal VOC", files[0], "its root element should be <annotation>")
    unread = {fold(stem(defect.file)) for defect in labels.defects}
    labelled = {sample.image for sample in samples}
    samples += [
        Sample(image, image)
        for folder in sorted({os.path.dirname(image) for image in labelled})
        for image in tree.listing(folder).images
        if image not in labelled and fold(stem(image)) not in unread
    ]
    for split, sample in _assign(tree, samples, unread, labels):
        labels.add(split, sample)
        if sample.source == sample.image:
            labels.warn("image with no label file (kept as background)", sample.image)
    names = {box.name for sample in samples for box in sample.boxes}
    labels.classes = labels.categories = _classes(tree, names, labels)
    return labels


def _image_folders(tree: Tree, folder: str) -> list[str]:
    below = filter(None, (tree.find(folder, parts(name)) for name in _IMAGE_FOLDERS))
    mirrors = tree.counterparts(folder, _LABEL_FOLDERS, _IMAGE_FOLDERS)
    return list(dict.fromkeys([folder, *mirrors, *below]))


def _parse(path: str) -> Element:
    data = read_bytes(path).removeprefix(codecs.BOM_UTF8).lstrip()
    enforce(data.count(b"<object"), MAX_BOXES_PER_IMAGE, "boxes")
    try:
        return ElementTree.fromstring(data)
    except DefusedXmlException:
        raise InputError("it declares XML entities, which are never expanded") from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"not valid XML ({error})") from None


def _text(element: Element, path: str) -> str | None:
    return (element.findtext(path) or "").strip() or None


def _sample(tree: Tree, path: str, document: Element, folders: list[str]) -> Sample:
    size = stated_size(_text(document, "{*}size/{*}width"), _text(document, "{*}size/{*}height"))
    image = _image(tree, path, _text(document, "{*}filename") or "", folders)
    return Sample(image, path, [_box(item) for item in document.iterfind("{*}object")], size)


def _image(tree: Tree, path: str, written: str, folders: list[str]) -> str:
    """The XML file's own name counts first: <filename> goes stale when files are renamed."""
    name = (parts(written) or [stem(path)])[-1]
    for folder in folders:
        if same := tree.listing(folder).images_by_stem.get(fold(stem(path))):
            return next((image for image in same if suffix(image) == suffix(name)), same[0])
    for folder in folders:
        if image := tree.locate(folder, written or name):
            return image
    folder = next((folder for folder in folders if tree.listing(folder).images), folders[0])
    return os.path.join(folder, name)


def _box(item: Element) -> Box:
    name = class_name(_text(item, "{*}name"))
    left, top, right, bottom = (
        number(_text(item, f"{{*}}bndbox/{{*}}{corner}"), f"<{corner}> of a {name}")
        for corner in ("xmin", "ymin", "xmax", "ymax")
    )
    crowd = flag(_text(item, "{*}difficult"), "<difficult>")
    return Box(name, [left, top, right - left, bottom - top], crowd)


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
                names = _listed_name(line)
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
    suffixes = "|".join(map(re.escape, (*IMAGE_SUFFIXES, ".xml")))
    return parts(re.sub(rf"({suffixes})(\s.*)?$|\s+-?[01]$", "", fold(line))) or [line]


def _classes(tree: Tree, used: set[str], labels: Labels) -> list[str]:
    """The classes in CVAT's labelmap.txt, where there is one; else those in use, sorted."""
    path = tree.find(tree.root, ["labelmap.txt"])
    if path is None:
        return sorted(used)
    declared = []
    with labels.reading(path):
        lines = [line for _, line in read_lines(path) if not line.startswith("#")]
        declared = [class_name(line.split(":")[0]) for line in lines]
    return [name for name in dict.fromkeys(declared) if name != "background" or name in used]
