"""Running a PyTorch detector on images."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.data.transforms import ResizeTransform
from detectron2.modeling import GeneralizedRCNN
from detectron2.structures import Boxes, Instances

from ..errors import InputError
from ..modeling import RelationRCNNWithTTA
from ..speed import accelerate, autocast, choose_precision, fuse
from .resizing import input_size


class TorchBackend:
    """Takes over `model`, which is changed for inference and cannot be trained or saved after."""

    def __init__(self, cfg: CfgNode, model: GeneralizedRCNN) -> None:
        if cfg.INPUT.RESIZE not in ("detectron2", "torchvision"):
            raise InputError(
                f"INPUT.RESIZE is {cfg.INPUT.RESIZE!r}; use detectron2 or torchvision."
            )
        self.device = torch.device(cfg.MODEL.DEVICE)
        self.precision = choose_precision(cfg)
        self.model: GeneralizedRCNN = accelerate(model.eval().requires_grad_(False))
        fuse(self.model, self.precision)
        self.batch_size = 1 if self.device.type == "cpu" else 8  # a CPU gains nothing from more
        self._input = cfg.INPUT
        self._augmented, self._longest_view = cfg.TEST.AUG.ENABLED, cfg.TEST.AUG.MAX_SIZE
        if self._augmented:
            self.model = RelationRCNNWithTTA(cfg, self.model)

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

    def run(self, inputs: list[dict[str, Any]]) -> list[Instances]:
        """Padding changes detections, so only images of one size share a batch."""
        by_size = defaultdict(list)
        for index, item in enumerate(inputs):
            by_size[item["image"].shape].append(index)
        results: dict[int, Any] = {}
        with torch.inference_mode(), self.context():
            for indices in by_size.values():
                results.update(zip(indices, self.model([inputs[i] for i in indices])))
        return [_editable(results[index]["instances"]) for index in range(len(inputs))]

    @contextmanager
    def context(self) -> Iterator[None]:
        """What `model` must be called under."""
        with torch.no_grad(), autocast(self.device, self.precision):
            yield

    def lower_threshold(self, score: float) -> None:
        for module in self.model.modules():
            for name in ("score_threshold", "test_score_thresh"):  # ours, and stock heads'
                if hasattr(module, name):
                    setattr(module, name, min(getattr(module, name), score))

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


def _editable(found: Instances) -> Instances:
    """Tensors made in inference mode refuse to be changed; copies of them do not."""
    for name, value in found.get_fields().items():
        if isinstance(value, Boxes | torch.Tensor):
            found.set(name, value.clone())
    return found
