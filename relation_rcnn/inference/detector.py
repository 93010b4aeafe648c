"""The Python interface for inference."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Real
from os import PathLike, fspath
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.modeling import PanopticFPN
from detectron2.structures import Instances
from PIL import Image
from torch import nn

from ..checkpoints.building import load_model
from ..checkpoints.keywords import as_opts, is_exported
from ..checkpoints.merging import ConfigSource
from ..checkpoints.settings import Settings
from ..checkpoints.user_modules import Imports, importing
from ..data.images import ImageLike, to_bgr
from ..errors import InputError
from ..name_lists import Names
from ..outputs.box_masks import as_arrays, paste_if_small
from ..outputs.detections import DetectionArrays, draw_detections
from .onnx_backend import OnnxBackend, exported_config
from .read_ahead import ahead
from .rescaling import Output, segment
from .streaming import BaseDetector, Item, reraise
from .tiles.tiler import Tiler
from .torch_backend import TorchBackend

DRAWN_THRESHOLD = 0.5  # for a detector with no threshold of its own


def _check_threshold(threshold: float) -> None:
    if not (isinstance(threshold, Real) and 0 <= threshold <= 1):
        raise InputError(f"The threshold is {threshold!r}; use a number from 0 to 1.")


class Detector(BaseDetector[Instances]):
    """Detects objects in images, as `DefaultPredictor` does.

    Args:
        weights: a checkpoint, or an exported `.onnx` file. Default: the config's, or else the
            bundled model. A `CfgNode` may also stand here, as it does in `DefaultPredictor(cfg)`.
        config_file: a file or a `CfgNode`; needed only for a checkpoint that carries no config.
        opts: config overrides, as `["KEY", value, ...]`.
        imports: your own modules, as `--import` takes them.
        class_names: for weights that carry none: a list, "a,b,c" or a text file.
        threshold: return every detection that scores this or more, and no other. Default: the
            config's own threshold and limit.
        tile: detect on tiles of this side, in the image's pixels. True takes the scale that the
            model was trained at, and False no tiles. Default: as the checkpoint says.

    Attributes:
        class_names: what `pred_classes` index.
        cfg: the config in use.
        overridden: the config keys that `opts` set.
        tile: the side of the tiles, or 0 if there are none.
    """

    cfg: CfgNode
    backend: TorchBackend | OnnxBackend

    @importing
    def __init__(
        self,
        weights: str | PathLike[str] | CfgNode | None = None,
        config_file: ConfigSource | None = None,
        *,
        opts: Sequence[Any] = (),
        imports: Imports = (),
        class_names: Names | None = None,
        threshold: float | None = None,
        tile: int | bool | None = None,
    ) -> None:
        for given in (weights, config_file):
            if not isinstance(given, str | PathLike | CfgNode | None):
                raise InputError(
                    f"Detector takes the weights and a config first, not {given!r}. Name every "
                    "other argument, as in threshold=0.5."
                )
        if isinstance(weights, CfgNode):
            if config_file is not None:
                raise InputError(
                    "Detector was given two configs: the first argument is the weights."
                )
            weights, config_file = None, weights
        weights = fspath(weights) if weights else None
        if weights and is_exported(weights):
            self.backend = exported = OnnxBackend.from_file(weights)
            self.cfg = exported_config(weights, config_file, opts)
            self.cfg.merge_from_list(as_opts(exported.settings))
            self.class_names = exported.names_for(class_names)
        else:
            settings = Settings.for_weights(config_file, weights, opts)
            self.cfg, model, self.class_names = load_model(settings, class_names)
            self.overridden = tuple(settings.overrides)
            self.backend = TorchBackend(self.cfg, model)
            if self.cfg.TEST.DETECTIONS_PER_CROWDED_IMAGE:  # it was trained on crowds
                self.backend.keep_all(self.cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST, self.overridden)
        self._set_up(threshold, tile)

    @classmethod
    def from_model(
        cls,
        cfg: CfgNode,
        model: nn.Module,
        class_names: list[str],
        *,
        threshold: float | None = None,
        tile: int | bool | None = None,
    ) -> "Detector":
        """A detector over a model in memory, which cannot be trained or saved afterwards."""
        detector = cls.__new__(cls)
        detector.cfg, detector.class_names = cfg, class_names
        detector.backend = TorchBackend(cfg, model)
        detector._set_up(threshold, tile)
        return detector

    def __call__(self, images: ImageLike | Sequence[ImageLike]) -> Any:
        """`{"instances": Instances}` for an image, or a list of those for a list.

        An image is a path, a Pillow image, or an array: BGR (H, W, 3) or grey (H, W). Deep pixels
        go to 8 bits as a file's do. Panoptic FPN also gives `sem_seg` and `panoptic_seg`.
        """
        given: list[Any] = list(images) if isinstance(images, list | tuple) else [images]
        pairs = ((None, image) for image in given)
        loaded = ahead(self._load, pairs, self._depth) if len(given) > 1 else map(self._load, pairs)
        outputs = [output for _, output in self._detect(loaded, reraise)]
        model = getattr(self.backend, "model", None)
        for output in outputs:
            paste_if_small(output["instances"])
            if isinstance(model, PanopticFPN):
                segment(output, model)
        return outputs if isinstance(images, list | tuple) else outputs[0]

    def stream(
        self,
        items: Iterable[Item],
        read: Callable[[Item], Any] = lambda item: item,
        on_error: Callable[[Item, Exception], None] = reraise,
        *,
        paste: bool = True,
    ) -> Iterator[tuple[Item, np.ndarray, Instances]]:
        """Yield each item, its image in 8-bit BGR, and its detections, in order.

        The next images are read and resized while the model runs, and only a few are held at once.

        Args:
            read: gives an item's image or its path, or None to skip it. It is called for one item
                after the other, on one thread. Paths are decoded on several, if there is a GPU.
            on_error: called with an item that cannot be read or run. That is skipped if it
                returns; by default, it raises the error.
            paste: False leaves even the masks of small images as `BoxMasks`.
        """
        for item, image, found in self.detect_each(items, read, on_error):
            if paste:
                paste_if_small(found)
            yield item, image, found

    def draw(
        self, image: ImageLike, output: Output | Instances, threshold: float | None = None
    ) -> Any:
        """A copy of the image with its detections: a Pillow image for one, or else a BGR array.

        Args:
            output: what the detector gave for this image.
            threshold: the lowest score to draw. Default: the detector's, or 0.5 if it has none.
        """
        found = output.get("instances") if isinstance(output, dict) else output
        if not isinstance(found, Instances):
            raise InputError(f"Expected the detector's output for one image, not {type(output)}.")
        pixels = to_bgr(image)
        if pixels.shape[:2] != tuple(found.image_size):
            raise InputError(
                f"The image's height and width are {pixels.shape[:2]}, but the detections are of "
                f"one with {tuple(found.image_size)}."
            )
        lowest = next(t for t in (threshold, self.threshold, DRAWN_THRESHOLD) if t is not None)
        _check_threshold(lowest)
        picture = draw_detections(
            pixels, as_arrays(found[found.scores >= lowest]), self.class_names
        )
        return Image.fromarray(picture[..., ::-1]) if isinstance(image, Image.Image) else picture

    def arrays(self, found: Instances) -> DetectionArrays:
        return as_arrays(found)

    def _set_up(self, threshold: float | None, tile: int | bool | None) -> None:
        cfg, self.threshold = self.cfg, threshold
        self._choose_tiles(tile, cfg.INPUT)
        self._tiler = Tiler(cfg, self.backend, self.tile) if self.tile else None
        if self.tile and cfg.TEST.DETECTIONS_PER_CROWDED_IMAGE:  # a tile may be crowded too
            self.backend.keep_all(cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST, self.overridden)
        if threshold is not None:
            _check_threshold(threshold)
            self.backend.keep_all(threshold, self.overridden)
