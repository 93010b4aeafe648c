"""A detector over an ONNX file, for whole images."""

from types import SimpleNamespace

from ...name_lists import Names
from ...outputs.detections import DetectionArrays
from ..streaming import BaseDetector
from .onnx_file import OnnxFile


class OnnxDetector(BaseDetector[DetectionArrays]):
    """What `predict` takes in place of a `Detector`, unless its `tile` turns out above 0.

    Args:
        weights, class_names, tile: as for `Detector`.
    """

    def __init__(self, weights: str, class_names: Names | None, tile: int | bool | None) -> None:
        self.backend = file = OnnxFile.from_file(weights)
        self.class_names = file.names_for(class_names)
        fixed = file.settings
        options = SimpleNamespace(
            MIN_SIZE_TEST=fixed["INPUT.MIN_SIZE_TEST"],
            MAX_SIZE_TEST=fixed["INPUT.MAX_SIZE_TEST"],
            TILE=SimpleNamespace(
                ENABLED=fixed["INPUT.TILE.ENABLED"], SIDE=fixed["INPUT.TILE.SIDE"]
            ),
        )
        self._choose_tiles(tile, options)

    def arrays(self, found: DetectionArrays) -> DetectionArrays:
        return found
