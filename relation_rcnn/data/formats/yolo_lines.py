"""Tells what the numbers on a YOLO line are: a box, a polygon or a pose, and what follows them.

Ultralytics' predictions end in a confidence, a track id or both. One line cannot show whether six
values are those or a triangle, or whether ten are a pose or a polygon, so all lines decide.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from ...errors import InputError
from ..dataset import Box
from ..limits import MAX_BOXES_PER_IMAGE, enforce
from ..masks import bounds
from ..parsing import integer, numbers, read_lines

# Tools let a box overhang the image a little. Anything further is not a fraction of it.
LARGEST_FRACTION = 1.5


class Line(NamedTuple):
    number: int
    class_id: int
    values: list[float]


@dataclass(frozen=True)
class Columns:
    """What the lines of one dataset hold."""

    keypoints: int = 0
    keypoint_values: int = 3  # 2 where a keypoint has no visibility
    tracked: bool = False  # an even count of values may end in a confidence and a track id


def read_label_file(path: str) -> list[Line]:
    rows = [(index, row.split()) for index, row in read_lines(path) if not row.startswith("#")]
    enforce(len(rows), MAX_BOXES_PER_IMAGE, "boxes")
    return [
        Line(index, integer(first, f"the class on line {index}"), numbers(rest, f"line {index}"))
        for index, (first, *rest) in rows
    ]


def infer_columns(lines: Iterable[Line]) -> Columns:
    """The columns of a dataset whose data.yaml has no kpt_shape."""
    rows = [line.values for line in lines if len(line.values) >= 6]
    lengths = {len(row) for row in rows}
    if lengths == {6} and any(all(row[at].is_integer() for row in rows) for at in (4, 5)):
        return Columns(tracked=True)
    if len(lengths) == 1:
        count, spare = divmod(len(rows[0]) - 4, 3)
        if not spare and all(value in (0, 1, 2) for row in rows for value in row[6::3]):
            return Columns(keypoints=count)
        if _look_like_poses(rows):
            raise InputError(
                "the lines hold a box and then points inside it, as poses do: give data.yaml a "
                "kpt_shape of [keypoints, 2], or [keypoints, 3] if each has a visibility"
            )
    even = [row for row in rows if len(row) % 2 == 0]
    return Columns(tracked=any(row[-1] > LARGEST_FRACTION for row in even) or _end_in_id_1(even))


def _end_in_id_1(rows: list[list[float]]) -> bool:
    """Whether every polygon ends in 1, although most come nowhere near the image's bottom edge."""
    if not all(len(row) >= 8 and row[-1] == 1 for row in rows):
        return False
    return 2 * sum(max(row[1:-2:2]) < 0.98 for row in rows) > len(rows)


def _look_like_poses(rows: list[list[float]]) -> bool:
    """Whether rows of one length fit as poses, and make poor polygons."""
    if not any(all(_holds_its_points(row, step) for row in rows) for step in (2, 3)):
        return False
    if len(rows[0]) < 8:  # nobody outlines every object with a triangle
        return len(rows) > 2
    return not all(map(_is_outline, rows))


def _is_outline(row: list[float]) -> bool:
    """Whether a ring never meets itself, or retraces an edge, as joining a mask's parts does."""
    from shapely.geometry import LinearRing  # slow to import, and only polygons need it

    points = list(zip(row[0::2], row[1::2]))
    edges = {(a, b) for a, b in pairwise(points) if a != b and (0, 0) not in (a, b)}
    return LinearRing(points).is_simple or any((b, a) in edges for a, b in edges)


def _holds_its_points(row: list[float], step: int) -> bool:
    x, y, width, height = row[:4]
    if min(x - width / 2, y - height / 2) < -0.02 or max(x + width / 2, y + height / 2) > 1.02:
        return False
    points = [point for point in zip(row[4::step], row[5::step]) if max(point) > 0]
    inside = sum(abs(u - x) <= 0.6 * width and abs(v - y) <= 0.6 * height for u, v in points)
    return 2 * inside > len(points) or not points


def count_trailing(lines: list[Line], columns: Columns) -> int:
    """How many values at the end of each of a file's lines are a confidence or a track id."""
    counts = [_trailing(line.values, columns) for line in lines]
    has_polygon = any(len(line.values) >= 6 and not count for line, count in zip(lines, counts))
    if has_polygon and not columns.keypoints and 1 not in counts:
        return 0  # the others end on the image's edge, not in an id
    if len(set(counts)) > 1:
        line, other = (lines[counts.index(count)] for count in (max(counts), min(counts)))
        raise InputError(
            f"line {line.number} has {len(line.values) + 1} values and line {other.number} has "
            f"{len(other.values) + 1}, but a file's lines must all end alike: in a confidence, a "
            "track id, both or neither"
        )
    return max(counts, default=0)


def _trailing(values: list[float], columns: Columns) -> int:
    if columns.keypoints:
        count = len(values) - 4 - columns.keypoints * columns.keypoint_values
        if columns.keypoint_values == 2 and count == columns.keypoints:
            return 0  # as likely a visibility for each keypoint, which kpt_shape should state
    else:
        count = len(values) % 2 or 2 * columns.tracked
    if count not in (1, 2) or len(values) - count < 4:
        return 0
    ids = [value >= 0 and value.is_integer() for value in values[-count:]]
    scores = [0 <= value <= 1 for value in values[-count:]]
    return count if all(map(max, ids, scores)) and (count == 1 or any(ids)) else 0


def as_box(line: Line, trailing: int, columns: Columns) -> Box:
    """A line's object, in fractions of the image. The caller names it."""
    values, step = line.values[: len(line.values) - trailing], columns.keypoint_values
    if len(values) in (4, 4 + columns.keypoints * step):
        x, y, width, height = values[:4]
        points = [_keypoint(*values[start : start + step]) for start in range(4, len(values), step)]
        keypoints = [value for point in points for value in point] or None
        return Box("", [x - width / 2, y - height / 2, width, height], keypoints=keypoints)
    if len(values) >= 6 and len(values) % 2 == 0 and not columns.keypoints:
        return Box("", bounds([values]), segmentation=[values])
    rest = f"and {columns.keypoints} keypoints" if columns.keypoints else "or a polygon's x y pairs"
    raise InputError(
        f"line {line.number} has {len(line.values) + 1} values, but should be a class and then "
        f"x_center y_center width height, {rest}"
    )


def _keypoint(x: float, y: float, visibility: float | None = None) -> list[float]:
    if visibility is None:
        visibility = 2 if min(x, y) >= 0 and max(x, y) > 0 else 0
    elif 0 < visibility < 1:  # a prediction's confidence
        visibility = 2 if visibility >= 0.5 else 0
    return [x, y, visibility]
