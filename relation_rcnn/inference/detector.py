"""The Python interface for inference."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from os import PathLike, fspath
from typing import Any, Protocol, TypeVar

import numpy as np
from detectron2.config import CfgNode
from detectron2.structures import Instances
from torch import nn

from ..checkpoints.building import load_model
from ..checkpoints.settings import Settings, is_exported
from ..data import to_8_bit
from ..errors import InputError
from .onnx_backend import OnnxBackend, exported_config
from .torch_backend import TorchBackend

Item = TypeVar("Item")


class Backend(Protocol):
    batch_size: int

    def prepare(self, image: np.ndarray) -> Any: ...

    def run(self, inputs: list[Any]) -> list[Instances]: ...

    def keep_all(self, threshold: float, fixed: Collection[str] = ()) -> None:
        """From now on, return all that scores `threshold` or more, as far as the limits allow.

        Args:
            fixed: the config keys that the user set. Their limits stay as they are.
        """

    def limit_reached(self, found: Instances) -> str | None:
        """After `keep_all`, the limit that leaves these detections incomplete, if one does."""


def _raise(item: object, error: Exception) -> None:
    raise error


class Detector:
    """Detects objects in BGR images, as `DefaultPredictor` does.

    Args:
        weights: a checkpoint, or an exported `.onnx` file. Default: the bundled model.
        config_file: needed only for a checkpoint that does not carry its config.
        opts: config overrides, as `["KEY", value, ...]`.
        class_names: for a checkpoint that does not carry them.

    Attributes:
        class_names: what `pred_classes` index.
        cfg: the config in use.
        overridden: the config keys that `opts` set.
    """

    cfg: CfgNode
    class_names: list[str]
    backend: Backend
    overridden: Collection[str] = ()

    def __init__(
        self,
        weights: str | PathLike[str] | None = None,
        config_file: str | PathLike[str] | None = None,
        *,
        opts: Sequence[Any] = (),
        class_names: Sequence[str] | None = None,
        threshold: float | None = None,
        tile: int | bool | None = None,
    ) -> None:
        self.threshold, self.tile = threshold, int(tile or 0)
        weights, config_file = (fspath(path) if path else None for path in (weights, config_file))
        if weights and is_exported(weights):
            self.backend = exported = OnnxBackend.from_file(weights)
            self.cfg = exported_config(weights, config_file, opts)
            self.cfg.TEST.DETECTIONS_PER_IMAGE = exported.detections_per_image
            self.class_names = list(class_names or exported.class_names)
            if len(self.class_names) != len(exported.class_names):
                raise InputError(f"{weights} has {len(exported.class_names)} classes to name.")
            return
        settings = Settings.for_weights(config_file, weights, opts)
        self.cfg, model, self.class_names = load_model(settings, class_names)
        self.overridden = tuple(settings.overrides)
        self.backend = TorchBackend(self.cfg, model)
        if self.cfg.TEST.DETECTIONS_PER_CROWDED_IMAGE:  # it was trained on crowds
            self.backend.keep_all(self.cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST, self.overridden)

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
        detector.threshold, detector.tile = threshold, int(tile or 0)
        detector.backend = TorchBackend(cfg, model)
        return detector

    def __call__(self, images: np.ndarray | Sequence[np.ndarray]) -> Any:
        """`{"instances": Instances}` for an image, or a list of those for a list.

        An image is BGR (H, W, 3) or grey (H, W). Deep pixels go to 8 bits as a file's do.
        """
        several = isinstance(images, list | tuple)
        pairs = ((None, _checked(image)) for image in (images if several else [images]))
        results = [{"instances": found} for _, _, found in self._detect(pairs, _raise)]
        return results if several else results[0]

    def stream(
        self,
        items: Iterable[Item],
        read: Callable[[Item], np.ndarray | None],
        on_error: Callable[[Item, Exception], None] = _raise,
    ) -> Iterator[tuple[Item, np.ndarray, Instances]]:
        """Yield each item, its image `read(item)` in 8-bit BGR, and its detections, in order.

        The next images are read while the model runs (on a GPU, by several threads at once), and
        only a few are held at a time.
        An item for which `read` returns None is skipped. So is one that cannot be read or run, if
        `on_error(item, error)` returns; by default, that raises the error.
        """

        def load(item: Item) -> tuple[Item, np.ndarray] | None:
            try:
                image = read(item)  # a camera's reader may write the next frame over this one
                return None if image is None else (item, _checked(image).copy())
            except Exception as error:
                on_error(item, error)
                return None

        return self._detect(filter(None, ahead(load, items, 2 * self.backend.batch_size)), on_error)

    def _detect(
        self, pairs: Iterator[tuple[Item, np.ndarray]], on_error: Callable[[Item, Exception], None]
    ) -> Iterator[tuple[Item, np.ndarray, Instances]]:
        while batch := list(islice(pairs, self.backend.batch_size)):
            found = None
            try:
                # Not on the reading threads: each would start its own pool of PyTorch's threads.
                found = self.backend.run([self.backend.prepare(image) for _, image in batch])
            except Exception as error:
                if len(batch) == 1:
                    on_error(batch[0][0], error)
                    continue
            if found is None:  # one by one, to tell which image it was
                for pair in batch:
                    yield from self._detect(iter([pair]), on_error)
            else:
                yield from ((*pair, result) for pair, result in zip(batch, found))


def ahead(function: Callable[[Item], Any], items: Iterable[Item], depth: int) -> Iterator[Any]:
    """`map`, on threads, at most `depth` items ahead of the consumer."""
    with ThreadPoolExecutor(max_workers=max(depth // 2, 1)) as pool:
        pending: deque[Future[Any]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _checked(image: Any) -> np.ndarray:
    if not isinstance(image, np.ndarray):
        hint = " cv2.imread returns None for a file that it cannot read." if image is None else ""
        raise InputError(f"Expected a BGR image as a NumPy array, not {type(image)}.{hint}")
    if image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,)) or not image.size:
        raise InputError(
            f"Expected a BGR image of shape (H, W, 3), or a grey one of (H, W), not {image.shape}. "
            "relation_rcnn.data.read_image reads any image file into that form."
        )
    if image.dtype.kind not in "buif":
        raise InputError(f"Expected a BGR image of real numbers, not of {image.dtype}.")
    image = np.atleast_3d(to_8_bit(image))
    return image if image.shape[2] == 3 else image.repeat(3, axis=2)
