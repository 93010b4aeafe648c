"""Reads YOLO text labels: boxes, polygons and poses, in Ultralytics' and Darknet's layouts."""

import os

from ...errors import InputError
from ..dataset import Box, Labels, Sample
from ..keypoints import PERSON_KEYPOINTS
from ..limits import MAX_BOXES_PER_IMAGE, MAX_CLASSES, MAX_INDEX_BYTES, enforce
from ..masks import bounds
from ..parsing import integer, numbers, read_lines
from ..splits import canonical_split, is_split, split_in
from .tree import Tree, fold, parts, stem, suffix
from .yolo_config import NAME_LISTS, YAML_SUFFIXES, Config, find_config, read_config, resolve

_IMAGE_FOLDERS = ("images", "jpegimages", "imgs", "img")
# Tools let a box overhang the image a little. Anything further is in pixels.
_LARGEST_FRACTION = 1.5


def find(tree: Tree) -> list[str]:
    """The dataset's data.yaml or list of names; the root where there are only label files."""
    configs = find_config(tree)
    if any(suffix(path) in YAML_SUFFIXES for path in configs):
        return configs
    return (configs or [tree.root]) if _labelled_folders(tree) else []


def read(tree: Tree, files: list[str], keypoints: bool = False) -> Labels:
    if len(files) > 1:
        raise InputError(f"{' and '.join(files)} each describe a dataset: give the one to use")
    labels, config = Labels(), Config()
    if files[0] != tree.root:
        with labels.reading(files[0]):
            config = read_config(files[0])
    if labels.defects:
        return labels
    for split, sources in _sources(tree, config, labels).items():
        for source in sources:
            is_folder = os.path.isdir(source)
            images = (_folder_images if is_folder else _listed_images)(tree, source, labels)
            _read_images(tree, config, split, source, images, labels)
    if not config.names:
        samples = (sample for samples in labels.splits.values() for sample in samples)
        count = max((int(box.name) + 1 for s in samples for box in s.boxes), default=0)
        config.names = {index: str(index) for index in range(count)}
        labels.notes.append("Found no data.yaml or classes.txt, so classes are named by number.")
    labels.categories = list(config.names.values())
    labels.classes = list(dict.fromkeys(labels.categories))
    if config.keypoints == len(PERSON_KEYPOINTS) and labels.classes == ["person"]:
        labels.keypoint_names = list(PERSON_KEYPOINTS)
    return labels


def _label_folders(tree: Tree, folder: str) -> list[str]:
    """Where the labels of a folder's images may be, in order of preference."""
    mirrors = tree.counterparts(folder, _IMAGE_FOLDERS, ["labels"])
    return [*mirrors, *filter(None, [tree.find(folder, ["labels"])]), folder]


def _label_file(tree: Tree, folders: list[str], image: str) -> str | None:
    name = [f"{stem(image)}.txt"]
    return next(filter(None, (tree.find(folder, name) for folder in folders)), None)


def _labelled_folders(tree: Tree) -> list[str]:
    def is_labelled(folder: str) -> bool:
        places = _label_folders(tree, folder)
        return any(_label_file(tree, places, image) for image in tree.listing(folder).images)

    return [folder for folder in tree.folders if is_labelled(folder)]


def _sources(tree: Tree, config: Config, labels: Labels) -> dict[str, list[str]]:
    """Each split's folders and lists: those in data.yaml, then those that it leaves out."""
    sources: dict[str, list[str]] = {}
    for split, entries in config.splits.items():
        for entry in entries:
            if path := resolve(tree, config, entry):
                # Name the split as its folder does: Roboflow writes "val: ../valid/images".
                name = split_in(parts(entry))
                same = canonical_split(name) == canonical_split(split)
                sources.setdefault(name if same else split, []).append(path)
            elif canonical_split(split) == "train" or len(entries) > 1:
                labels.fail("missing split", config.file, f"{split}: {entry} does not exist")
            else:  # Roboflow names all three splits, even those that it did not export
                labels.warn("split that does not exist (left out)", config.file, entry)
    stated = {canonical_split(split) for split in sources}
    if stated:  # only what lies beside data.yaml can belong to the same dataset
        here = os.path.dirname(config.file)
        used = tuple(path + os.sep for paths in sources.values() for path in paths)
        for folder in _labelled_folders(tree):
            names = parts(os.path.relpath(folder, here))
            split = split_in(names)
            plain = all(is_split(name) or fold(name) in _IMAGE_FOLDERS for name in names)
            new = canonical_split(split) not in stated | {""}
            if plain and new and not (folder + os.sep).startswith(used):
                sources.setdefault(split, []).append(folder)
        return sources
    for path in tree.listing(tree.root).files:
        if suffix(path) == ".txt" and is_split(stem(path)) and not _is_label(tree, path):
            sources[stem(path)] = [path]
    if not sources:
        folders = _labelled_folders(tree)
        for folder in folders:
            sources.setdefault(split_in(tree.relative(folder)), []).append(folder)
    return sources


def _is_label(tree: Tree, path: str) -> bool:
    return fold(stem(path)) in tree.listing(os.path.dirname(path)).images_by_stem


def _folder_images(tree: Tree, top: str, labels: Labels) -> list[str]:
    """The images under `top`. Labels there whose image is gone are reported."""
    images = []
    for folder in tree.walk(top):
        listing = tree.listing(folder)
        images += listing.images
        place = _label_folders(tree, folder)[0]
        if not listing.images and fold(os.path.basename(folder)) not in _IMAGE_FOLDERS:
            continue
        for path in tree.listing(place).files:
            if fold(stem(path)) not in listing.images_by_stem and _holds_boxes(path):
                labels.fail("missing image", path, f"no image in {folder} has this name")
    return images


def _holds_boxes(path: str) -> bool:
    if suffix(path) != ".txt" or fold(os.path.basename(path)) in NAME_LISTS:
        return False
    try:
        lines = read_lines(path)
        return bool(lines) and len(numbers(lines[0][1].split(), "a line")) >= 5
    except InputError:
        return False


def _listed_images(tree: Tree, path: str, labels: Labels) -> list[str]:
    here = os.path.dirname(path)
    folders = [here, tree.root, *filter(None, [tree.find(here, ["images"])])]
    images = []
    with labels.reading(path):
        for _, line in read_lines(path, MAX_INDEX_BYTES):
            found = filter(None, (tree.locate(folder, line) for folder in folders))
            images.append(next(found, os.path.join(here, *parts(line))))
    return images


def _read_images(
    tree: Tree, config: Config, split: str, source: str, images: list[str], labels: Labels
) -> None:
    places = {folder: _label_folders(tree, folder) for folder in set(map(os.path.dirname, images))}
    files = [_label_file(tree, places[os.path.dirname(image)], image) for image in images]
    if images and not any(files) and canonical_split(split) == "test":
        labels.warn("split with no label files (left out)", source)
        return
    for image, file in zip(images, files):
        sample = Sample(image, file or image, normalized=True)
        labels.add(split, sample)
        if file:
            with labels.reading(file):
                sample.boxes = _read_boxes(file, config, labels)
        elif os.path.exists(image):
            labels.warn("image with no label file (kept as background)", image)


def _read_boxes(path: str, config: Config, labels: Labels) -> list[Box]:
    lines = [(index, line) for index, line in read_lines(path) if not line.startswith("#")]
    enforce(len(lines), MAX_BOXES_PER_IMAGE, "boxes")
    boxes = []
    for index, line in lines:
        first, *rest = line.split()
        class_id = integer(first, f"the class on line {index}")
        box = _box(numbers(rest, f"line {index}"), config, index)
        if class_id not in (config.names or range(MAX_CLASSES)):
            known = f"one of the {len(config.names)} in {config.file}" if config.names else "valid"
            labels.fail("unknown class", path, f"line {index}: class {class_id} is not {known}")
        elif max(map(abs, box.xywh)) > _LARGEST_FRACTION:
            detail = f"line {index}: YOLO needs fractions of the image's size, from 0 to 1"
            labels.fail("pixel coordinates", path, detail)
            break
        else:
            box.name = config.names.get(class_id, str(class_id))
            boxes.append(box)
    return boxes


def _box(values: list[float], config: Config, index: int) -> Box:
    step = config.keypoint_values
    if len(values) in (4, 4 + config.keypoints * step):
        x, y, width, height = values[:4]
        box = Box("", [x - width / 2, y - height / 2, width, height])
        points = [values[start : start + step] for start in range(4, len(values), step)]
        if step == 2:
            points = [[*point, 2 * (min(point) >= 0 and max(point) > 0)] for point in points]
        box.keypoints = [value for point in points for value in point] or None
        return box
    if len(values) >= 6 and len(values) % 2 == 0 and not config.keypoints:
        return Box("", bounds([values]), segmentation=[values])
    expected = f"{config.keypoints} keypoints" if config.keypoints else "a polygon's x y pairs"
    raise InputError(
        f"line {index} has {len(values) + 1} values, but should be a class and then "
        f"x_center y_center width height, {'and' if config.keypoints else 'or'} {expected}"
    )
