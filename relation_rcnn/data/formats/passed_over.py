"""Names what a dataset's folder holds that the reader did not use."""

import os
from pathlib import Path

from ..dataset import Labels
from .tree import Tree, suffix

# Labels in any format, and what tools leave beside them.
NOT_PICTURES = {
    *("", ".txt", ".xml", ".json", ".yaml", ".yml", ".names", ".labels", ".data", ".csv"),
    *(".md", ".cache", ".db", ".ini", ".py", ".sh", ".ipynb", ".zip"),
}


def report_passed_over(tree: Tree, labels: Labels, whole_folder: bool) -> None:
    """Name each unused file beside the images. With `whole_folder`, name unused folders too."""
    images = {sample.image for samples in labels.splits.values() for sample in samples}
    used: dict[str, set[str]] = {}
    for folder, name in map(os.path.split, images):
        used.setdefault(folder, set()).add(name)
    reported = {defect.file for defect in labels.defects}
    real: dict[str, set[str]] = {}
    for folder, names in used.items():
        real.setdefault(os.path.realpath(folder), set()).update(names)
    above = {str(parent) for folder in used for parent in Path(folder).parents}
    for folder in dict.fromkeys([*sorted(used), *(tree.folders if whole_folder else [])]):
        names = real.get(os.path.realpath(folder), set())
        listing = tree.listing(folder)
        unused = [
            path
            for path in listing.files
            if os.path.basename(path) not in names and suffix(path) not in NOT_PICTURES
        ]
        if names or folder in above:
            readable = set(listing.images)
            for path in unused:
                if path not in readable:
                    labels.warn("file of a type that is not read (passed over)", path)
                elif path not in reported:
                    labels.warn("image that no split lists (passed over)", path)
        elif unused and folder not in reported:
            detail = f"{len(unused):,} files" if unused[1:] else os.path.basename(unused[0])
            labels.warn("folder that no split uses (passed over)", folder, detail)
    for folder in sorted(tree.tool_folders):
        labels.warn("folder of a tool's results (passed over)", folder)
