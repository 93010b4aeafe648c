"""The Python interface for inference."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from numbers import Integral, Real
from os import PathLike, fspath
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import PanopticFPN
from detectron2.structures import Instances
from PIL import Image
from torch import nn

from ..checkpoints.building import load_model
from ..checkpoints.merging import ConfigSource
from ..checkpoints.settings import Settings, is_exported
from ..checkpoints.user_modules import Imports, importing
from ..data.images import ImageLike, to_bgr
from ..errors import InputError
from ..name_lists import Names, listed
from ..outputs.box_masks import paste_if_small
from ..outputs.detections import draw_detections
from .onnx_backend import OnnxBackend, exported_config
from .read_ahead import ahead
from .rescaling import Output, segment
from .resizing import scale_of
from .tiles.tiler import Tiler
from .tiles.windows import MIN_SIDE, native_side, trained_side
from .torch_backend import TorchBackend

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
OnError = Callable[[Any, Exception], None]

DRAWN_THRESHOLD = 0.5  # for a detector with no threshold of its own
HINTED_SHRINK = 3  # an image that is shrunk this much more than those in training gets a hint


class _Loaded(NamedTuple):
    item: Any
    image: np.ndarray
    prepared: Any  # None for an image that is cut into tiles


def _raise(item: object, error: Exception) -> None:
    raise error


def _check_threshold(threshold: float) -> None:
    if not (isinstance(threshold, Real) and 0 <= threshold <= 1):
        raise InputError(f"The threshold is {threshold!r}; use a number from 0 to 1.")


class Detector:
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
    class_names: list[str]
    backend: TorchBackend | OnnxBackend
    overridden: Collection[str] = ()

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
            self.cfg.merge_from_list([word for pair in exported.settings.items() for word in pair])
            self.class_names = listed(class_names) or list(exported.class_names)
            if len(self.class_names) != len(exported.class_names):
                raise InputError(f"{weights} has {len(exported.class_names)} classes to name.")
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
        outputs = [output for _, output in self._detect(loaded, _raise)]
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
        on_error: Callable[[Item, Exception], None] = _raise,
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

        def grab(item: Item) -> tuple[Item, Any]:
            try:
                image = read(item)  # a camera's reader may write the next frame over this one
                return item, image.copy() if isinstance(image, np.ndarray) else image
            except Exception as error:
                return item, error

        def load(grabbed: Future[tuple[Item, Any]]) -> _Loaded | None:
            item, image = grabbed.result()
            try:
                if isinstance(image, Exception):
                    raise image
                return None if image is None else self._load((item, image))
            except Exception as error:
                on_error(item, error)
                return None

        with ThreadPoolExecutor(max_workers=1) as reader:
            loaded = ahead(load, (reader.submit(grab, item) for item in items), self._depth)
            for (item, image, _), output in self._detect(filter(None, loaded), on_error):
                if paste:
                    paste_if_small(output["instances"])
                yield item, image, output["instances"]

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
        picture = draw_detections(pixels, found[found.scores >= lowest].to("cpu"), self.class_names)
        return Image.fromarray(picture[..., ::-1]) if isinstance(image, Image.Image) else picture

    def limit_reached(self, found: Instances) -> str | None:
        """The limit that leaves the latest image's detections incomplete, if one does."""
        if self._tiler and self._is_tiled(found.image_size):
            return self._tiler.limit
        return self.backend.limit_reached(found)

    def _set_up(self, threshold: float | None, tile: int | bool | None) -> None:
        cfg, self.threshold = self.cfg, threshold
        chosen = cfg.INPUT.TILE.ENABLED if tile is None else tile
        if not isinstance(chosen, Integral) or (
            chosen and chosen is not True and chosen < MIN_SIDE
        ):
            raise InputError(f"The tiles' side is {tile!r}; use {MIN_SIDE} pixels or more.")
        self.tile = trained_side(cfg.INPUT) if chosen is True else int(chosen)
        self._tiler = Tiler(cfg, self.backend, self.tile) if self.tile else None
        self._may_hint = tile is None and not self.tile
        if self.tile and cfg.TEST.DETECTIONS_PER_CROWDED_IMAGE:  # a tile may be crowded too
            self.backend.keep_all(cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST, self.overridden)
        if threshold is not None:
            _check_threshold(threshold)
            self.backend.keep_all(threshold, self.overridden)

    @property
    def _depth(self) -> int:
        """How many images are loaded ahead of the model."""
        return 1 if self.tile else 2 * self.backend.batch_size

    def _is_tiled(self, size: Sequence[int]) -> bool:
        return 0 < self.tile < max(size)

    def _hint_at_tiles(self, height: int, width: int) -> None:
        options = self.cfg.INPUT
        shrink = 1 / scale_of(height, width, options)
        if shrink >= HINTED_SHRINK * max(trained_side(options) / native_side(options), 1):
            self._may_hint = False
            logger.warning(
                "A %d x %d image is shrunk %.1f times, so small objects may be missed. To detect "
                "on tiles, pass --tile, or tile=True in Python.",
                *(width, height, shrink),
            )

    def _load(self, pair: tuple[Any, ImageLike]) -> _Loaded:
        image = to_bgr(pair[1])
        tiled = self._is_tiled(image.shape[:2])
        return _Loaded(pair[0], image, None if tiled else self.backend.prepare(image))

    def _run(self, batch: list[_Loaded]) -> list[Output]:
        if self._tiler and batch[0].prepared is None:
            return [self._tiler(batch[0].image)]
        for each in batch:
            if self._may_hint:
                self._hint_at_tiles(*each.image.shape[:2])
        return self.backend.detect([each.prepared for each in batch])

    def _detect(
        self, loaded: Iterator[_Loaded], on_error: OnError
    ) -> Iterator[tuple[_Loaded, Output]]:
        while batch := list(islice(loaded, 1 if self.tile else self.backend.batch_size)):
            outputs = None
            try:
                outputs = self._run(batch)
            except Exception as error:
                if len(batch) == 1:
                    on_error(batch[0].item, error)
                    continue
            if outputs is None:  # one by one, to tell which image it was
                for each in batch:
                    yield from self._detect(iter([each]), on_error)
                continue
            for each, output in zip(batch, outputs):
                # Indexing also copies the tensors, which as they come refuse to be changed.
                found, lowest = output["instances"], self.threshold or -torch.inf
                yield each, output | {"instances": found[found.scores >= lowest]}
