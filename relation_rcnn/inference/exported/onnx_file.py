"""An exported file in ONNX Runtime: its inputs, outputs and description."""

import json
import logging
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ...errors import InputError
from ...name_lists import Names, listed
from ...outputs.detections import DetectionArrays
from ..proposal_count import proposals_needed
from .threads import thread_count

logger = logging.getLogger(__name__)

INPUT, OUTPUTS = "image", ["boxes", "scores", "classes"]
# These follow, if the model has that head: chances (M, S, S) over each box; x, y, score (M, K, 3).
MASKS, KEYPOINTS = "masks", "keypoints"
FEWEST_PROPOSALS = 256  # of any packaged config; taken for a file that does not state its own
# Each of these passes slows the session's start, and none makes an exported graph faster.
IDLE_OPTIMIZERS = [
    *("ConstantSharing", "GatherSliceToSplitFusion", "GatherToSliceFusion", "ReshapeFusion"),
    *("GemmActivationFusion", "MatMulScaleFusion", "MatmulTransposeFusion"),
]

File = TypeVar("File", bound="OnnxFile")


class OnnxFile:
    """The back end for an exported file, with its results as `DetectionArrays`.

    Attributes:
        settings: the config keys that the file fixes, with their values.
    """

    batch_size = 1

    def __init__(self, model: bytes, name: str) -> None:
        """From bytes, so that the model cannot name other files to read."""
        if not find_spec("onnxruntime"):
            raise InputError("ONNX files need one more package: pip install onnxruntime")
        import onnxruntime

        self._name = name
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        options.intra_op_num_threads = thread_count()
        available = onnxruntime.get_available_providers()
        local = [p for p in ("CUDAExecutionProvider", "CPUExecutionProvider") if p in available]
        try:
            self._session = onnxruntime.InferenceSession(
                model, options, providers=local, disabled_optimizers=IDLE_OPTIMIZERS
            )
            metadata = self._session.get_modelmeta().custom_metadata_map
            self.class_names: list[str] = json.loads(metadata["class_names"])
            self.detections_per_image = int(metadata["detections_per_image"])
            self._proposals = int(metadata.get("proposals", FEWEST_PROPOSALS))
            self._threshold = float(metadata["score_threshold"])
            self.trained_photos: str = metadata.get("trained_photos", "")
            sizes = json.loads(metadata["preprocessing"])
            tile = json.loads(metadata.get("tile", "{}"))
            trained = np.ravel(sizes.get("trained_short_sides", sizes["short_side"]))
            shapes = {output.name: output.shape for output in self._session.get_outputs()}
            self._outputs = [*OUTPUTS, *(key for key in (MASKS, KEYPOINTS) if key in shapes)]
            self.settings = {
                "MODEL.MASK_ON": MASKS in shapes,
                "MODEL.KEYPOINT_ON": KEYPOINTS in shapes,
                "TEST.DETECTIONS_PER_IMAGE": self.detections_per_image,
                "MODEL.ROI_HEADS.SCORE_THRESH_TEST": self._threshold,
                "INPUT.MIN_SIZE_TEST": int(sizes["short_side"]),
                "INPUT.MIN_SIZE_TRAIN": tuple(map(int, trained)),
                "INPUT.MAX_SIZE_TEST": int(sizes["max_long_side"]),
                "INPUT.TILE.ENABLED": bool(tile.get("ENABLED")),
                "INPUT.TILE.SIDE": int(tile.get("SIDE", 0)),
            }
            if KEYPOINTS in shapes and isinstance(count := shapes[KEYPOINTS][1], int):
                self.settings["MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS"] = count
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise InputError(f"{name} is damaged, or not from `relation-rcnn export`.") from error

    @classmethod
    def from_file(cls: type[File], path: str) -> File:
        if not Path(path).is_file():
            raise InputError(f"The model {path} does not exist.")
        return cls(Path(path).read_bytes(), path)

    def names_for(self, class_names: Names | None) -> list[str]:
        """The names that a user gave, or else the file's own."""
        names = listed(class_names) or list(self.class_names)
        if len(names) != len(self.class_names):
            raise InputError(f"{self._name} has {len(self.class_names)} classes to name.")
        return names

    def prepare(self, image: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(image, dtype=np.uint8)

    def detect(self, inputs: list[np.ndarray]) -> list[dict[str, Any]]:
        return [{"instances": found} for found in self.run(inputs)]

    def run(self, inputs: list[np.ndarray]) -> list[Any]:
        """The detections of each BGR image (H, W, 3)."""
        results = []
        for image in inputs:
            arrays = dict(zip(self._outputs, self._session.run(self._outputs, {INPUT: image})))
            results.append(DetectionArrays(image.shape[:2], **arrays))
        return results

    def keep_all(self, threshold: float, fixed: Collection[str] = ()) -> None:
        """The graph's threshold and limits are fixed at export."""
        if threshold < self._threshold:
            logger.warning(
                "The ONNX file drops scores under %g. For lower ones, export it again with "
                "MODEL.ROI_HEADS.SCORE_THRESH_TEST %g.",
                *(self._threshold, threshold),
            )
        self._threshold = max(self._threshold, threshold)

    def limit_reached(self, found: Any) -> str | None:
        if 0 <= self.detections_per_image <= (found.scores >= self._threshold).sum():
            limit, key = f"{self.detections_per_image:,} detections", "TEST.DETECTIONS_PER_IMAGE"
        elif proposals_needed(found.scores) > self._proposals:
            limit, key = f"{self._proposals:,} proposals", "MODEL.RPN.POST_NMS_TOPK_TEST"
        else:
            return None
        return f"the ONNX file's fixed limit of {limit}: export it again with a higher {key}"
