"""What Detectron2's registries build. Importing this package registers it."""

from . import anchors  # noqa: F401
from .backbones import TimmBackbone
from .box_head import RelationBoxHead
from .deformable_pooler import DeformableROIPooler
from .learned_nms import LearnedNMS
from .postprocessing import NMS, POSTPROCESSOR_REGISTRY, PostProcessor, SoftNMS, build_postprocessor
from .refiner import BoxRefiner
from .roi_heads import RelationCascadeROIHeads, RelationROIHeads
from .tta import RelationRCNNWithTTA

__all__ = [
    "NMS",
    "POSTPROCESSOR_REGISTRY",
    "BoxRefiner",
    "DeformableROIPooler",
    "LearnedNMS",
    "PostProcessor",
    "RelationBoxHead",
    "RelationCascadeROIHeads",
    "RelationRCNNWithTTA",
    "RelationROIHeads",
    "SoftNMS",
    "TimmBackbone",
    "build_postprocessor",
]
