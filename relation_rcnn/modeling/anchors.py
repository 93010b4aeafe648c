import torch
from detectron2.modeling import ANCHOR_GENERATOR_REGISTRY
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.structures import Boxes
from torch import Tensor


@ANCHOR_GENERATOR_REGISTRY.register()
class TorchvisionAnchorGenerator(DefaultAnchorGenerator):
    """torchvision's anchors: whole pixels, at a stride of the image's size over the map's."""

    def forward(self, features: list[Tensor]) -> list[Boxes]:
        image = [side * self.strides[0] for side in features[0].shape[-2:]]
        anchors = []
        for feature, cell in zip(features, self.cell_anchors):
            rows, columns = (
                torch.arange(count, device=cell.device) * (side // count)
                for side, count in zip(image, feature.shape[-2:])
            )
            y, x = torch.meshgrid(rows, columns, indexing="ij")
            shifts = torch.stack([x, y, x, y], dim=-1).reshape(-1, 1, 4)
            anchors.append(Boxes((shifts.float() + cell.round()).reshape(-1, 4)))
        return anchors
