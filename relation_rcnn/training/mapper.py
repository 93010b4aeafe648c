"""Turns a dataset record into a training example."""

import copy
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.data import DatasetMapper
from detectron2.data import transforms as T
from detectron2.data.detection_utils import check_image_size
from fvcore.transforms import Transform

from ..data import read_image
from ..errors import InputError
from ..inference.tiles.windows import Window, random_window
from ..modeling.tta import mirrored_classes, mirrors


class ResizeToAPixelOrMore(T.ResizeShortestEdge):
    """The stock resize rounds the short side of a very thin image to nothing."""

    def get_transform(self, image: np.ndarray) -> Transform:
        resize = super().get_transform(image)
        if isinstance(resize, T.ResizeTransform):
            resize.new_h, resize.new_w = max(resize.new_h, 1), max(resize.new_w, 1)
        return resize


class Recolor(T.Augmentation):
    """Scales brightness and saturation, each by up to `strength` either way, in one pass."""

    def __init__(self, strength: float) -> None:
        self._init(locals())

    def get_transform(self, image: np.ndarray) -> Transform:
        brightness, saturation = 1 + np.random.uniform(-self.strength, self.strength, 2)
        matrix = brightness * (saturation * np.eye(3) + (1 - saturation) / 3)
        return T.ColorTransform(lambda pixels: cv2.transform(np.ascontiguousarray(pixels), matrix))


class CutWindow(Transform):
    """Takes a window of an image. Polygons are only moved, as a mask is made within its box."""

    def __init__(self, window: Window) -> None:
        self.window = window

    def apply_image(self, image: np.ndarray) -> np.ndarray:
        return self.window.cut(image)

    def apply_segmentation(self, mask: np.ndarray) -> np.ndarray:
        return self.window.cut(mask, padding=0)

    def apply_coords(self, points: np.ndarray) -> np.ndarray:
        return points - self.window[:2]


class TrainingMapper(DatasetMapper):
    """The stock mapper, with the project's image reader, tiles and two more augmentations.

    Windows of one size also keep every step at one shape, for which kernels are built once.
    """

    @configurable
    def __init__(
        self,
        is_train: bool,
        *,
        mirrored: Sequence[int] = (),
        tiling: CfgNode | None = None,
        **options: Any,
    ) -> None:
        """
        Args:
            mirrored: each class's index in a mirrored image; empty if each keeps its own.
            tiling: a config's INPUT node, if its TILE settings are to be followed.
            options: `DatasetMapper`'s.
        """
        super().__init__(is_train, **options)
        self.mirrored, self.tiling = mirrored, tiling

    @classmethod
    def from_config(cls, cfg: CfgNode, is_train: bool = True) -> dict[str, Any]:
        if cfg.MODEL.META_ARCHITECTURE == "PanopticFPN":
            raise InputError(
                "train reads no semantic labels, which PanopticFPN needs. Train it with "
                "Detectron2's DefaultTrainer, and then run upgrade."
            )
        options = super().from_config(cfg, is_train)
        options["tiling"] = cfg.INPUT
        options["mirrored"] = mirrored_classes(cfg).tolist()
        options["augmentations"] = [
            ResizeToAPixelOrMore(step.short_edge_length, step.max_size, step.sample_style)
            if isinstance(step, T.ResizeShortestEdge)
            else step
            for step in options["augmentations"]
        ]
        if side := cfg.INPUT.TRAIN_WINDOW:
            options["augmentations"].append(T.FixedSizeCrop((side, side)))
        if cfg.INPUT.COLOR_JITTER:
            options["augmentations"].append(Recolor(cfg.INPUT.COLOR_JITTER))
        return options

    def __call__(self, record: dict[str, Any]) -> dict[str, Any]:
        record = copy.deepcopy(random_window(record, self.tiling) if self.tiling else record)
        image = read_image(record["file_name"])
        check_image_size(record, image)
        example = T.AugInput(image[:, :, ::-1] if self.image_format == "RGB" else image)
        cut = T.TransformList([CutWindow(record.pop("window"))] if "window" in record else [])
        example.transform(cut)
        transforms = cut + self.augmentations(example)
        if self.mirrored and mirrors(transforms):
            for box in record["annotations"]:
                box["category_id"] = self.mirrored[box["category_id"]]
        record["image"] = torch.from_numpy(example.image.transpose(2, 0, 1).copy())
        self._transform_annotations(record, transforms, example.image.shape[:2])
        return record
