"""The paper's 2fc + RM box head."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY
from detectron2.modeling.roi_heads import FastRCNNConvFCHead
from torch import Tensor, nn

from ..errors import InputError
from ..layers import RelationModule
from ..layers.contrast import Contrast
from ..layers.geometry import init_local
from ..layers.tiled.factors import BoxPairs


@ROI_BOX_HEAD_REGISTRY.register()
class RelationBoxHead(FastRCNNConvFCHead):
    """The stock head, with relation modules between each fully connected layer and its ReLU.

    It keeps the stock parameter names, and gives the stock outputs until it is trained.
    """

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        conv_dims: list[int],
        fc_dims: list[int],
        conv_norm: str = "",
        num_modules: Sequence[int] = (1, 1),
        local_start: bool = True,
        normalize: bool = True,
        contrast: bool = False,
        **module_options: Any,
    ) -> None:
        """
        Args:
            num_modules: how many relation modules follow each fully connected layer.
            local_start: start W_G by favouring near boxes of like size, not at random.
            contrast: add a `Contrast` module after the first layer.
            normalize, module_options: for `RelationModule`.
        """
        super().__init__(input_shape, conv_dims=conv_dims, fc_dims=fc_dims, conv_norm=conv_norm)
        if len(num_modules) != len(fc_dims) or min(num_modules, default=-1) < 0:
            raise InputError(
                f"MODEL.RELATION.NUM_MODULES is {tuple(num_modules)}, but it needs one count for "
                f"each of the {len(fc_dims)} layers of MODEL.ROI_BOX_HEAD.NUM_FC, such as "
                f"{(1,) * len(fc_dims)}."
            )
        self.relations = nn.ModuleList(
            nn.ModuleList(
                RelationModule(dim, normalize=normalize, **module_options) for _ in range(count)
            )
            for dim, count in zip(fc_dims, num_modules)
        )
        self.contrast = Contrast(fc_dims[0], input_shape.channels) if contrast else None
        self.spatial_dims = (2, 3)  # of the pooled features
        for module in self.modules():
            if local_start and isinstance(module, RelationModule) and module.geometry is not None:
                init_local(module.geometry)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        relation = cfg.MODEL.RELATION
        return super().from_config(cfg, input_shape) | {
            "num_modules": relation.NUM_MODULES,
            "local_start": relation.LOCAL_START,
            "normalize": relation.NORMALIZE,
            "contrast": relation.CONTRAST,
            "num_relations": relation.NUM_RELATIONS,
            "key_dim": relation.KEY_DIM,
            "geometry_dim": relation.GEOMETRY_DIM,
            "geometry": relation.GEOMETRY,
        }

    def forward(self, x: Tensor, boxes: list[Tensor], num_keys: Sequence[int | None]) -> Tensor:
        """
        Args:
            x: the pooled features of every image's boxes, in order.
            boxes: each image's boxes. Nothing attends across images.
            num_keys: how many of each image's first boxes may be attended to; None for all.
        """
        counts = [b.shape[0] for b in boxes]
        appearance = None if self.contrast is None else _split(x.mean(self.spatial_dims), counts)
        for conv in self.conv_norm_relus:
            x = conv(x)
        x = x.flatten(1)
        pairs = [BoxPairs(*image) for image in zip(boxes, num_keys)]
        for index, (fc, modules) in enumerate(zip(self.fcs, self.relations.children())):
            images = _split(fc(x), counts)
            if index == 0 and self.contrast is not None and appearance is not None:
                images = list(map(self.contrast, images, appearance, num_keys))
            for module in modules.children():
                images = list(map(module, images, pairs))
            x = torch.cat(images).relu()
        return x


def _split(x: Tensor, counts: list[int]) -> list[Tensor]:
    """Each image's rows. One image is not split, since a trace would fix its count."""
    return list(x.split(counts)) if len(counts) > 1 else [x]
