"""Where the packaged configs and weights are, and the `relation-rcnn://` prefix for weights."""

from pathlib import Path
from typing import IO, Any

from detectron2.utils.file_io import PathHandler, PathManager

PACKAGE = Path(__file__).parent
WEIGHTS = PACKAGE / "weights"
SAMPLE_IMAGE = PACKAGE / "sample.jpg"
PORTABLE_NMS = WEIGHTS / "portable_nms.pth"
PIXEL_REFINER = WEIGHTS / "pixel_refiner.pth"
# A wheel holds the configs inside the package, and a checkout beside it.
CONFIGS = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"
TINY = str(CONFIGS / "relation_tiny.yaml")
FPN = str(CONFIGS / "relation_fpn.yaml")

PREFIX = "relation-rcnn://"
BUNDLED_MODEL = PREFIX + "tiny_voc5.pth"
# What `--weights coco` names: the model zoo's Faster R-CNN R50-FPN 3x, with COCO's 80 classes.
COCO_MODEL = "detectron2://COCO-Detection/faster_rcnn_R_50_FPN_3x/137849458/model_final_280758.pkl"


class PackagedWeights(PathHandler):
    def _get_supported_prefixes(self) -> list[str]:
        return [PREFIX]

    def _get_local_path(self, path: str, **kwargs: Any) -> str:
        return str(WEIGHTS / path.removeprefix(PREFIX))

    def _open(self, path: str, mode: str = "r", **kwargs: Any) -> IO[Any]:
        return open(self._get_local_path(path), mode)


PathManager.register_handler(PackagedWeights())


def silence_telemetry() -> None:
    """Turn off iopath's telemetry, which only ever prints a traceback."""
    PathManager.set_logging(False)
