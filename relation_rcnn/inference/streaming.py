"""The loop from images to detections, which every back end shares. It needs no PyTorch."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from ..data.images import ImageLike, to_bgr
from ..outputs.detections import DetectionArrays
from .read_ahead import ahead
from .tiles.tile_sides import chosen_side, native_side, trained_side

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Found = TypeVar("Found")  # one image's detections
OnError = Callable[[Any, Exception], None]

HINTED_SHRINK = 3  # an image that is shrunk this much more than those in training gets a hint


class _Loaded(NamedTuple):
    item: Any
    image: np.ndarray
    prepared: Any  # None for an image that is cut into tiles


def reraise(item: object, error: Exception) -> None:
    raise error


class BaseDetector(ABC, Generic[Found]):
    """Reads and prepares images ahead of a back end, and runs it on them in order.

    A subclass sets `backend` and `class_names`, and calls `_choose_tiles`.
    """

    backend: Any
    class_names: list[str]
    overridden: Collection[str] = ()
    threshold: float | None = None
    _tiler: Any = None

    @abstractmethod
    def arrays(self, found: Found) -> DetectionArrays:
        """An image's detections in the form in which they are drawn and written."""

    def detect_each(
        self, items: Iterable[Item], read: Callable[[Item], Any], on_error: OnError = reraise
    ) -> Iterator[tuple[Item, np.ndarray, Found]]:
        """As `Detector.stream`, with no mask pasted."""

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
                yield item, image, output["instances"]

    def limit_reached(self, found: Any) -> str | None:
        """The limit that leaves the latest image's detections incomplete, if one does."""
        if self._tiler and self._is_tiled(found.image_size):
            return self._tiler.limit
        return self.backend.limit_reached(found)

    def _choose_tiles(self, tile: int | bool | None, options: Any) -> None:
        """Set `tile`, by the argument of that name and `options`, the config's INPUT node."""
        self.tile, self._input = chosen_side(tile, options), options
        self._may_hint = tile is None and not self.tile

    @property
    def _depth(self) -> int:
        """How many images are loaded ahead of the model."""
        return 1 if self.tile else 2 * self.backend.batch_size

    def _is_tiled(self, size: Sequence[int]) -> bool:
        return 0 < self.tile < max(size)

    def _hint_at_tiles(self, height: int, width: int) -> None:
        options = self._input
        limits = options.MIN_SIZE_TEST, options.MAX_SIZE_TEST
        shrink = max(np.divide(sorted((height, width)), limits)) if all(limits) else 1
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

    def _run(self, batch: list[_Loaded]) -> list[dict[str, Any]]:
        if self._tiler and batch[0].prepared is None:
            return [self._tiler(batch[0].image)]
        for each in batch:
            if self._may_hint:
                self._hint_at_tiles(*each.image.shape[:2])
        return self.backend.detect([each.prepared for each in batch])

    def _detect(
        self, loaded: Iterator[_Loaded], on_error: OnError
    ) -> Iterator[tuple[_Loaded, dict[str, Any]]]:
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
                found, lowest = output["instances"], self.threshold or -math.inf
                yield each, output | {"instances": found[found.scores >= lowest]}
