"""Reads YOLO text labels: boxes, polygons and poses, in Ultralytics' and Darknet's layouts."""

import os

from ...errors import InputError
from ..dataset import Box, Labels, Sample
from ..keypoints import PERSON_KEYPOINTS
from ..limits import MAX_CLASSES, MAX_INDEX_BYTES
from ..parsing import numbers, read_lines
from ..splits import canonical_split, is_split, split_in
from .class_names import note_shared_names
from .passed_over import NOT_PICTURES
from .tree import Tree, fold, parts, stem, suffix
from .yolo_config import (
    NAME_LISTS,
    YAML_SUFFIXES,
    Config,
    find_config,
    names_in,
    read_config,
    resolve,
)
from .yolo_lines import (
    LARGEST_FRACTION,
    Columns,
    Line,
    as_box,
    count_trailing,
    infer_columns,
    read_label_file,
)

TITLE = "YOLO"
_IMAGE_FOLDERS = ("images", "jpegimages", "imgs", "img")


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
            _add_images(tree, split, source, images, labels)
    _report_unused_labels(tree, labels)
    splits = sorted(labels.splits, key=lambda split: canonical_split(split) != "train")
    samples = [s for split in splits for s in labels.splits[split] if s.source != s.image]
    _read_classes_and_boxes(tree, config, samples, labels)
    labels.keypoint_names, labels.flip_indices = config.keypoint_names, config.flip_indices
    if not labels.keypoint_names and labels.classes == ["person"]:
        sizes = {len(box.keypoints) for s in samples for box in s.boxes if box.keypoints}
        if sizes == {3 * len(PERSON_KEYPOINTS)}:
            labels.keypoint_names = list(PERSON_KEYPOINTS)
    return labels


def _read_classes_and_boxes(
    tree: Tree, config: Config, samples: list[Sample], labels: Labels
) -> None:
    """The first samples' list of names sets the order of the classes."""
    lines: dict[str, list[Line]] = {}
    lists: dict[str, Config] = {}
    for path in dict.fromkeys(sample.source for sample in samples):
        with labels.reading(path):
            lines[path] = read_label_file(path)
    for folder in dict.fromkeys(map(os.path.dirname, lines)):
        with labels.reading(folder):
            lists[folder] = names_in(tree, folder, config)
    columns = config.columns or Columns()
    with labels.reading(config.file or tree.root):
        columns = config.columns or infer_columns(line for file in lines.values() for line in file)
    scored = 0
    for sample in samples:
        own, names = lines.get(sample.source, []), lists.get(os.path.dirname(sample.source), config)
        with labels.reading(sample.source):
            trailing = count_trailing(own, columns)
            sample.boxes = _boxes(sample.source, own, trailing, columns, names, labels)
            scored += len(own) if trailing else 0
    if scored:
        labels.notes.append(f"Ignored the confidence or track id that ends {scored:,} lines.")
    for file, declared in {found.file: found.names for found in lists.values()}.items():
        note_shared_names(declared.values(), file, labels)
    first, *others = (list(found.names.values()) for found in lists.values() or [config])
    if not config.names:
        count = max((int(box.name) + 1 for s in samples for box in s.boxes), default=0)
        first = [str(index) for index in range(count)]
        labels.notes.append("Found no data.yaml or classes.txt, so classes are named by number.")
    labels.categories = first
    labels.classes = list(dict.fromkeys(name for names in [first, *others] for name in names))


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
        unread = {fold(stem(p)): p for p in listing.files if suffix(p) not in NOT_PICTURES}
        for path in tree.listing(place).files:
            if fold(stem(path)) not in listing.images_by_stem and _holds_boxes(path):
                detail = f"no image in {folder} has this name"
                if file := unread.get(fold(stem(path))):
                    detail = f"{file} is of a type that is not read; convert it to JPEG or PNG"
                labels.fail("missing image", path, detail)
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
        lines = [line for _, line in read_lines(path, MAX_INDEX_BYTES)]
        for line, found in zip(lines, tree.locate_images(folders, lines)):
            images.append(found or os.path.join(here, *parts(line)))
    return images


def _add_images(tree: Tree, split: str, source: str, images: list[str], labels: Labels) -> None:
    places = {folder: _label_folders(tree, folder) for folder in set(map(os.path.dirname, images))}
    files = [_label_file(tree, places[os.path.dirname(image)], image) for image in images]
    if images and not any(files) and canonical_split(split) == "test":
        labels.warn("split with no label files (left out)", source)
        return
    for image, file in zip(images, files):
        labels.add(split, Sample(image, file or image, normalized=True))
        if not file and os.path.exists(image):
            labels.warn("image with no label file (kept as background)", image)


def _report_unused_labels(tree: Tree, labels: Labels) -> None:
    """A label file that no image uses is fatal where an image of its name goes without one."""
    samples = [sample for split in labels.splits.values() for sample in split]
    bare = {
        fold(name): sample.image
        for sample in samples
        if sample.source == sample.image
        for name in (stem(sample.image), os.path.basename(sample.image))
    }
    known = {sample.source for sample in samples} | {defect.file for defect in labels.defects}
    unused = [path for path in tree.with_suffix(".txt") if path not in known and _holds_boxes(path)]
    if not unused:
        return
    owned = set()  # by an image that no split lists, which is reported as passed over
    for folder in tree.folders:
        places = _label_folders(tree, folder)
        owned |= {_label_file(tree, places, image) for image in tree.listing(folder).images}
    for path in unused:
        if path in owned:
            continue
        if image := bare.get(fold(stem(path))):
            place = _proper_folder(tree, os.path.dirname(image))
            detail = f"{image} has none; move it to {os.path.join(place, stem(image))}.txt"
            labels.fail("label file that no image uses", path, detail)
        else:
            labels.warn("label file that no image uses (passed over)", path)


def _proper_folder(tree: Tree, folder: str) -> str:
    """Where the layout calls for the labels of a folder's images, though it may not exist yet."""
    first, *others = _label_folders(tree, folder)
    if others or any(_is_label(tree, p) for p in tree.listing(folder).files if suffix(p) == ".txt"):
        return first
    names = tree.relative(folder)
    for index in reversed(range(len(names))):
        if fold(names[index]) in _IMAGE_FOLDERS:
            return os.path.join(tree.root, *names[:index], "labels", *names[index + 1 :])
    return first


def _boxes(
    path: str, lines: list[Line], trailing: int, columns: Columns, config: Config, labels: Labels
) -> list[Box]:
    boxes = []
    for line in lines:
        box, place = as_box(line, trailing, columns), f"line {line.number}"
        if line.class_id not in (config.names or range(MAX_CLASSES)):
            known = f"one of the {len(config.names)} in {config.file}" if config.names else "valid"
            labels.fail("unknown class", path, f"{place}: class {line.class_id} is not {known}")
        elif max(map(abs, box.xywh)) > LARGEST_FRACTION:
            detail = f"{place}: YOLO needs fractions of the image's size, from 0 to 1"
            labels.fail("pixel coordinates", path, detail)
            break
        else:
            box.name = config.names.get(line.class_id, str(line.class_id))
            boxes.append(box)
    return boxes
