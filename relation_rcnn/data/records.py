"""The one check that every format goes through: it turns samples into Detectron2's records."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from . import masks
from .dataset import XYWH_ABS, Box, Labels, Record, Sample
from .images import ImageError, probe_image
from .keypoints import shifted
from .limits import MAX_BOXES_PER_IMAGE, MAX_KEYPOINTS, enforce

_IMAGES_PER_TASK = 128
_FAR = 0.05  # past an edge, as a share of the image's side
_Probe = tuple[int, int, bool] | tuple[str, str]


def check_split(samples: list[Sample], labels: Labels) -> list[Record]:
    """The records of the images that can be used, sorted by file. Defects go to `labels`."""
    samples = sorted(samples, key=lambda sample: sample.image)
    ids = {sample.image_id for sample in samples} - {None}
    class_ids = {name: index for index, name in enumerate(labels.classes)}
    _check_units(samples, labels)
    probes = _probe_all(samples)
    _check_places(samples, probes, labels)
    records = []
    for index, (sample, probe) in enumerate(zip(samples, probes), 1):
        if len(probe) == 2:
            origin = "" if sample.source == sample.image else f"labelled in {sample.source}"
            labels.fail(probe[0], sample.image, probe[1] or origin)
            continue
        width, height, swapped = probe
        if sample.size not in (None, (width, height)):
            labels.fail("size mismatch", sample.image, _mismatch(sample, width, height, swapped))
            continue
        with labels.reading(sample.source, os.path.basename(sample.image)):
            records.append(
                {
                    "file_name": sample.image,
                    "height": height,
                    "width": width,
                    "image_id": sample.image_id if len(ids) == len(samples) else index,
                    "annotations": _annotations(sample, width, height, class_ids, labels),
                }
            )
            if ids_in_file := labels.category_ids.get(sample.source):
                records[-1].update(source_id=sample.source_id, category_ids=ids_in_file)
    return records


def _probe_all(samples: list[Sample]) -> list[_Probe]:
    def probe(sample: Sample) -> _Probe:
        try:
            return probe_image(sample.image)
        except ImageError as error:
            return error.kind, error.detail

    def probe_from(start: int) -> list[_Probe]:
        return [probe(sample) for sample in samples[start : start + _IMAGES_PER_TASK]]

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        batches = pool.map(probe_from, range(0, len(samples), _IMAGES_PER_TASK))
        return [result for batch in batches for result in batch]


def _mismatch(sample: Sample, width: int, height: int, swapped: bool) -> str:
    stated = " x ".join(map(str, sample.size or ()))
    detail = f"it is {width} x {height}, but {sample.source} says {stated}"
    if swapped and sample.size == (height, width):
        detail += "; the labels ignore its EXIF rotation, so remove that tag or label it upright"
    return detail


def _check_units(samples: list[Sample], labels: Labels) -> None:
    """Refuse a split whose every box lies within its first pixel."""
    sources = [s for s in samples if not s.normalized and any(box.xywh for box in s.boxes)]
    values = (value for sample in sources for box in sample.boxes for value in box.xywh)
    if sources and all(value <= 1 for value in values):
        boxes = (box for sample in sources for box in sample.boxes)
        if any(box.xywh and 0 < box.xywh[2] < 1 for box in boxes):
            detail = "the boxes are fractions of the image, but this format needs pixels"
            labels.fail("normalized coordinates", sources[0].source, detail)


def _check_places(samples: list[Sample], probes: list[_Probe], labels: Labels) -> None:
    """Refuse a split with so many boxes far outside their images that they have another form."""
    count, far, like_corners = 0, [], True
    for sample, probe in zip(samples, probes):
        if len(probe) == 2 or sample.size not in (None, probe[:2]):
            continue
        width, height = (1, 1) if sample.normalized else probe[:2]
        share = 0.5 if sample.normalized else 1  # YOLO's first two values are the centre
        for x, y, w, h in (box.xywh for box in sample.boxes if box.xywh):
            count += 1
            like_corners &= x <= share * w and y <= share * h and w <= width and h <= height
            if max(-x / width, -y / height, (x + w) / width - 1, (y + h) / height - 1) > _FAR:
                far.append(sample)
    if len(far) > max(1, count / (5 if like_corners else 2)):
        cause = "they may be in another form, or for larger images"
        if far[0].normalized:
            cause = "a line must be a class and then x_center y_center width height, in that order"
        elif like_corners and far[0].source in labels.category_ids:
            cause = 'if each "bbox" is two corners, give it a "bbox_mode" of 0'
        detail = f"{len(far):,} of the split's {count:,} are; {cause}"
        labels.fail("boxes far outside their images", far[0].source, detail)


def _annotations(
    sample: Sample, width: int, height: int, class_ids: dict[str, int], labels: Labels
) -> list[dict[str, Any]]:
    def warn(kind: str) -> None:
        detail = f"{box.name} at {[round(value, 1) for value in box.xywh]}"
        labels.warn(kind, sample.source, f"{detail} in {os.path.basename(sample.image)}")

    enforce(len(sample.boxes), MAX_BOXES_PER_IMAGE, "boxes")
    annotations, seen = [], set()
    for box in sample.boxes:
        box = _in_pixels(box, width, height) if sample.normalized else box
        mask = masks.clean(box.segmentation, width, height) if box.segmentation else None
        xywh = box.xywh or (masks.bounds(mask) if mask else [0.0] * 4)
        inside = _clipped(xywh, width, height)
        key = (box.name, box.crowd, *xywh)
        if box.name not in class_ids:
            labels.fail("unknown class", sample.source, f"{box.name} is not a declared class")
        elif min(xywh[2:]) <= 0:
            warn("box with no area (dropped)")
        elif min(inside[2:]) <= 0:
            warn("box outside its image (dropped)")
        elif key in seen:
            warn("repeated box (dropped)")
        else:
            seen.add(key)
            if max(xywh[2] - inside[2], xywh[3] - inside[3]) > 1:
                warn("box past the edge of its image (clipped)")
            annotations.append(_annotation(box, inside, mask, class_ids[box.name]))
    return annotations


def _annotation(box: Box, xywh: list[float], mask: masks.Mask | None, class_id: int) -> Record:
    annotation = {
        "bbox": xywh,
        "bbox_mode": XYWH_ABS,
        "category_id": class_id,
        "iscrowd": int(box.crowd),
        "area": box.area or (masks.area(mask) if mask else xywh[2] * xywh[3]),
    }
    if mask:
        annotation["segmentation"] = mask
    if box.keypoints:
        enforce(len(box.keypoints) // 3, MAX_KEYPOINTS, "keypoints")
        annotation["keypoints"] = shifted(box.keypoints, 0.5)
    return annotation


def _in_pixels(box: Box, width: int, height: int) -> Box:
    def scaled(values: list[float], *scales: int) -> list[float]:
        return [round(value * scales[i % len(scales)], 6) for i, value in enumerate(values)]

    box = replace(box, xywh=scaled(box.xywh, width, height))
    if isinstance(box.segmentation, list):
        box.segmentation = [scaled(polygon, width, height) for polygon in box.segmentation]
    if box.keypoints:  # these are positions already, not the pixel indices that COCO gives
        box.keypoints = shifted(scaled(box.keypoints, width, height, 1), -0.5)
    return box


def _clipped(xywh: list[float], width: int, height: int) -> list[float]:
    x, y, w, h = xywh
    if x >= 0 and y >= 0 and x + w <= width + 1e-6 and y + h <= height + 1e-6:
        return xywh
    left, top = max(x, 0.0), max(y, 0.0)
    return [left, top, min(x + w, width) - left, min(y + h, height) - top]


def settle_masks(records: list[Record], labels: Labels) -> bool:
    """Leave a mask on every box or on none, as Detectron2 needs. Return whether there are any."""
    annotations = [annotation for record in records for annotation in record["annotations"]]
    count = sum("segmentation" in annotation for annotation in annotations)
    if 2 * count <= len(annotations):
        if count:
            labels.notes.append(
                f"Left out masks: {count:,} of {len(annotations):,} boxes have one."
            )
        for annotation in annotations:
            annotation.pop("segmentation", None)
        return False
    for record in records:
        for annotation in record["annotations"]:
            if "segmentation" not in annotation:
                annotation["segmentation"] = masks.rectangle(annotation["bbox"])
                labels.warn("box with no mask (its rectangle stands in)", record["file_name"])
    return True


def settle_keypoints(records: list[Record], labels: Labels) -> list[str]:
    """Give every box the same number of keypoints, or none. Return their names."""
    labelled = (a["keypoints"] for r in records for a in r["annotations"] if "keypoints" in a)
    first = next(labelled, None)
    if first is None:
        return []
    names = labels.keypoint_names or [str(index) for index in range(len(first) // 3)]
    for record in records:
        for annotation in record["annotations"]:
            count = len(annotation.setdefault("keypoints", [0.0] * 3 * len(names)))
            if count != 3 * len(names):
                detail = f"a box has {count} values, but {len(names)} keypoints need 3 each"
                labels.fail("bad keypoints", record["file_name"], detail)
    return names
