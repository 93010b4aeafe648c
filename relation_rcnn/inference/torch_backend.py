"""Running a PyTorch detector on images."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.data.transforms import ResizeTransform
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import Instances

from ..errors import InputError
from ..modeling import RelationRCNNWithTTA
from ..modeling.crowds import limits_of, lower_threshold, under
from ..speed import accelerate, autocast, choose_precision, fuse
from .headroom import Headroom
from .overflow import NotFinite, watch_for_overflow
from .rescaling import Output, defer_masks, in_float32, rescaled
from .resizing import input_size

Result = TypeVar("Result")


class TorchBackend:
    """Takes over `model`, which is changed for inference and cannot be trained or saved after.

    Attributes:
        models: `model` and, in half precision, a float32 copy for the images that overflow.
    """

    def __init__(self, cfg: CfgNode, model: GeneralizedRCNN) -> None:
        if cfg.INPUT.RESIZE not in ("detectron2", "torchvision"):
            raise InputError(
                f"INPUT.RESIZE is {cfg.INPUT.RESIZE!r}; use detectron2 or torchvision."
            )
        if cfg.INPUT.FORMAT not in ("BGR", "RGB"):
            raise InputError(f"INPUT.FORMAT is {cfg.INPUT.FORMAT!r}; only BGR and RGB can be run.")
        self.device = torch.device(cfg.MODEL.DEVICE)
        self.precision = choose_precision(cfg)
        model = accelerate(model.eval().requires_grad_(False))
        watch_for_overflow(model)
        self._augmented, self._longest_view = cfg.TEST.AUG.ENABLED, cfg.TEST.AUG.MAX_SIZE
        self._defers_masks = cfg.MODEL.MASK_ON and hasattr(model, "roi_heads")
        self._defers_masks &= not self._augmented
        if self._defers_masks:
            defer_masks(model)
        self.models = [model]
        if self.precision != torch.float32:  # `fuse` rounds the weights for good
            self.models.append(copy.deepcopy(model).cpu())
        fuse(model, self.precision)
        # A CPU gains nothing from more, and augmented views run one by one.
        self.batch_size = 1 if self.device.type == "cpu" or self._augmented else 8
        self._input = cfg.INPUT
        self._headroom: Headroom | None = None
        if self._augmented:
            self.models = [RelationRCNNWithTTA(cfg, each) for each in self.models]
        self.model: GeneralizedRCNN = self.models[0]

    def prepare(self, image: np.ndarray, zoom: float = 1.0) -> dict[str, Any]:
        """A BGR image as the model's input, at `zoom` times the test size."""
        height, width = image.shape[:2]
        options = self._input
        if self._augmented:  # it resizes by itself, and would round a very thin image's side to 0
            least = math.ceil(max(height, width) / self._longest_view)
            size = [max(height, least), max(width, least)]
        else:
            size = input_size(torch.tensor([height, width]), options, zoom).tolist()
        image = self._resize(image, size)
        image = cv2.cvtColor(image, cv2.COLOR_BGR2RGB) if options.FORMAT == "RGB" else image
        return {"image": _as_batch(image)[0], "height": height, "width": width}

    def detect(self, inputs: list[dict[str, Any]]) -> list[Output]:
        """Padding changes detections, so only images of one size share a batch."""
        by_size = defaultdict(list)
        for index, item in enumerate(inputs):
            by_size[item["image"].shape].append(index)
        results: dict[int, Output] = {}
        with torch.inference_mode():
            for indices in by_size.values():
                results.update(zip(indices, self._run_batch([inputs[i] for i in indices])))
            return [self._with_room(item, results[index]) for index, item in enumerate(inputs)]

    @contextmanager
    def context(self, model: GeneralizedRCNN | None = None) -> Iterator[None]:
        """What `self.model`, or that one of `models`, must be called under."""
        precision = self.precision if model in (None, self.model) else torch.float32
        with torch.no_grad(), autocast(self.device, precision):
            yield

    def call(self, function: Callable[[GeneralizedRCNN], Result]) -> Result:
        """`function(model)`, and once more in float32 if half precision overflows."""
        try:
            with self.context():
                return function(self.model)
        except NotFinite:
            if len(self.models) == 1:
                raise
        exact = self.models[1]
        with torch.inference_mode(False):
            exact.to(self.device)
        heads = getattr(self.model, "roi_heads", None)
        if heads is not None and hasattr(heads, "postprocessor"):  # it may have been replaced
            exact.roi_heads.postprocessor = heads.postprocessor
        with self.context(exact), under(limits_of(self.model), exact):
            return function(exact)

    def keep_all(self, threshold: float, fixed: Collection[str] = ()) -> None:
        """From now on, return all that scores `threshold` or more, as far as the limits allow.

        Args:
            fixed: the config keys that the user set. Their limits stay as they are.
        """
        lower_threshold(self.model, threshold)
        self._headroom = Headroom(self.model, threshold, fixed)

    def limit_reached(self, found: Instances) -> str | None:
        """After `keep_all`, the limit that leaves these detections incomplete, if one does."""
        return self._headroom.limit_reached(found) if self._headroom else None

    def _run_batch(self, batch: list[dict[str, Any]]) -> list[Output]:
        def detect(model: GeneralizedRCNN) -> list[Output]:
            if not self._defers_masks:
                return list(map(in_float32, model(batch)))
            outputs = model([{"image": item["image"]} for item in batch])
            for output, item in zip(outputs, batch):
                output["instances"] = rescaled(output["instances"], item["height"], item["width"])
            return list(map(in_float32, outputs))

        if len(batch) == 1:
            return self.call(detect)
        with suppress(NotFinite), self.context():
            return detect(self.model)
        # One by one, so that no image's precision depends on the others.
        return [self._run_batch([item])[0] for item in batch]

    def _with_room(self, item: dict[str, Any], output: Output) -> Output:
        """Run an image again, with higher limits, for as long as it fills them."""
        limits = None
        while self._headroom and (limits := self._headroom.needed(output["instances"], limits)):
            with under(limits, self.model):
                (output,) = self._run_batch([item])
        return output

    def _resize(self, image: np.ndarray, size: list[int]) -> np.ndarray:
        if self._input.RESIZE == "torchvision":
            pixels = F.interpolate(_as_batch(image).float(), size, mode="bilinear")
        elif self.precision == torch.float32:
            return ResizeTransform(*image.shape[:2], *size).apply_image(image)
        else:  # faster, and within one grey level of that
            pixels = F.interpolate(_as_batch(image), size, mode="bilinear", antialias=True)
        return pixels[0].permute(1, 2, 0).numpy()


def _as_batch(image: np.ndarray) -> torch.Tensor:
    """(H, W, 3) as (1, 3, H, W), with no copy unless the array is read-only or strided."""
    return torch.from_numpy(np.require(image, None, ["C", "W"]))[None].permute(0, 3, 1, 2)
