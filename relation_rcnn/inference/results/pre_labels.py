"""`predict --save-labels`: detections as the labels of a new dataset."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ...data.dataset import Box
from ...data.keypoints import shifted
from ...data.masks import rectangle
from ...data.saving import NewDataset, distinct_stems, outlines
from ...data.splits import frame_name
from ...outputs.detections import KEYPOINT_THRESHOLD, DetectionArrays
from ..sources import Source


class PreLabels(NewDataset):
    """A new dataset of the sources' images and frames.

    Args:
        class_names: the model's.
        kept: the classes to label, if not all. The dataset declares only these.
        frame_step: 1 keeps every frame of a video, 2 every second one, and so on.
    """

    def __init__(
        self,
        folder: Path,
        format: str,
        sources: Sequence[Source],
        class_names: list[str],
        kept: Sequence[str] = (),
        frame_step: int = 1,
    ) -> None:
        super().__init__(folder, format, [name for name in class_names if not kept or name in kept])
        self._class_names, self._frame_step = class_names, frame_step
        stems = distinct_stems([source.path for source in sources], self._writer.RESERVED)
        self._stems = dict(zip(sources, stems))

    def label(
        self, source: Source, image: np.ndarray, found: DetectionArrays, frame: int | None = None
    ) -> None:
        """Add an image or a video's frame, with its detections."""
        name = self._stems[source]
        if frame is None:
            self.add(name, image, self._boxes(found), source.path)
        elif frame % self._frame_step == 0:
            self.add(frame_name(name, frame), image, self._boxes(found), None)

    def _boxes(self, found: DetectionArrays) -> list[Box]:
        corners = found.boxes.astype(float).round(2)
        xywh = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).round(2).tolist()
        boxes = [Box(self._class_names[i], b) for i, b in zip(found.classes.tolist(), xywh)]
        for box, ((rows, columns), mask) in zip(boxes, found.mask_crops()):
            box.segmentation = outlines(mask, columns.start, rows.start) or rectangle(box.xywh)
        if found.keypoints is not None:
            for box, points in zip(boxes, found.keypoints.astype(float)):
                seen = points[:, 2] > KEYPOINT_THRESHOLD
                values = np.reshape(shifted(points.ravel().tolist(), -0.5), (-1, 3)).round(2)
                box.keypoints = [
                    value
                    for (x, y, _), is_seen in zip(values.tolist(), seen)
                    for value in ((x, y, 2) if is_seen else (0, 0, 0))
                ]
        return [box for box in boxes if min(box.xywh[2:]) > 0]
