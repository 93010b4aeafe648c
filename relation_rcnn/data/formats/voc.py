"""Reads Pascal VOC XML: the devkit's layout, CVAT's and Roboflow's, or files beside the images."""

import codecs
import os
import re
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from ...errors import InputError
from ..dataset import Box, Labels, Sample
from ..limits import MAX_BOXES_PER_IMAGE, enforce
from ..masks import around_turned, bounds
from ..parsing import class_name, flag, number, read_bytes, read_lines, stated_size
from .per_image import add_samples, find_image, image_folders
from .tree import Tree

TITLE = "Pascal VOC XML"
_SWAPPED = "box with swapped corners (put in order)"


def find(tree: Tree) -> list[str]:
    return tree.with_suffix(".xml")


def read(tree: Tree, files: list[str], keypoints: bool = False) -> Labels:
    labels = Labels()
    places = image_folders(tree, files)
    samples = []
    for path in files:
        with labels.reading(path):
            document = _parse(path)
            if document.tag == "annotation":
                samples.append(_sample(tree, path, document, places[os.path.dirname(path)], labels))
            else:
                labels.warn("XML that is not Pascal VOC (left out)", path, f"<{document.tag}>")
    if not samples and not any(defect.fatal for defect in labels.defects):
        labels.fail("not Pascal VOC", files[0], "its root element should be <annotation>")
    add_samples(tree, samples, labels)
    swapped = [defect.file for defect in labels.defects if defect.kind == _SWAPPED]
    count = sum(len(sample.boxes) for sample in samples)
    if count / 2 < len(swapped) < count:  # a tool that swaps them by rule swaps them all
        detail = f"{len(swapped):,} of {count:,} have them: <xmax> and <ymax> may hold a size"
        labels.fail("most boxes have swapped corners", swapped[0], detail)
    names = {box.name for sample in samples for box in sample.boxes}
    labels.classes = labels.categories = _classes(tree, names, labels)
    return labels


def _parse(path: str) -> Element:
    data = read_bytes(path).removeprefix(codecs.BOM_UTF8).lstrip()
    enforce(data.count(b"<object"), MAX_BOXES_PER_IMAGE, "boxes")
    # The XML parser itself knows no multi-byte encoding but Unicode's, so not GBK or Shift JIS.
    declared = re.match(rb"""<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""", data)
    try:
        return ElementTree.fromstring(data.decode(declared[1].decode()) if declared else data)
    except DefusedXmlException:
        raise InputError("it declares XML entities, which are never expanded") from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        advice = "" if data.isascii() else "; if it is not UTF-8 text, save it as UTF-8"
        raise InputError(f"not valid XML ({error}){advice}") from None


def _text(element: Element, path: str) -> str | None:
    return (element.findtext(path) or "").strip() or None


def _sample(tree: Tree, path: str, document: Element, folders: list[str], labels: Labels) -> Sample:
    size = stated_size(_text(document, "{*}size/{*}width"), _text(document, "{*}size/{*}height"))
    image = find_image(tree, path, _text(document, "{*}filename") or "", folders)
    boxes = [_box(item, path, labels) for item in document.iterfind("{*}object")]
    return Sample(image, path, boxes, size)


def _box(item: Element, path: str, labels: Labels) -> Box:
    name = class_name(_text(item, "{*}name"))
    left, top, right, bottom = (
        number(_text(item, f"{{*}}bndbox/{{*}}{corner}"), f"<{corner}> of a {name}")
        for corner in ("xmin", "ymin", "xmax", "ymax")
    )
    crowd = flag(_text(item, "{*}difficult"), "<difficult>")
    if right < left or bottom < top:
        labels.warn(_SWAPPED, path, name)
    xywh = bounds([[left, top, right, bottom]])
    for attribute in item.iterfind("{*}attributes/{*}attribute"):  # as CVAT writes them
        if _text(attribute, "{*}name") == "rotation":
            xywh = around_turned(xywh, number(_text(attribute, "{*}value") or 0, "rotation"))
    return Box(name, xywh, crowd)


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
