"""Which kinds of model can take the project's parts, and one-line refusals for the others.

docs/own-detector.md has the table. Building a stock model calls none of this project's code, so
`guard_stock_heads` has to wrap the stock classes' `from_config`.
"""

from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import (
    META_ARCH_REGISTRY,
    GeneralizedRCNN,
    PanopticFPN,
    ProposalNetwork,
    RetinaNet,
    ROIHeads,
    SemanticSegmentor,
)
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from torch import nn

from ..errors import InputError

NUM_CLASSES = "MODEL.ROI_HEADS.NUM_CLASSES"
_STOCK_FROM_CONFIG = {
    kind: kind.from_config.__func__
    for kind in (ROIHeads, RetinaNet, SemanticSegmentor, ProposalNetwork)
}


def check_kind(cfg: CfgNode) -> None:
    """Refuse a model that no command can run, or that would ignore the project's parts."""
    name = cfg.MODEL.META_ARCHITECTURE
    if _is_a(cfg, SemanticSegmentor, ProposalNetwork):
        raise InputError(f"{name} detects no objects, so Relation R-CNN cannot run it.")
    refuse_rotated(cfg)
    if _is_a(cfg, PanopticFPN) and not cfg.MODEL.MASK_ON:
        raise InputError(
            f"{name} needs its masks. For boxes only, also set MODEL.META_ARCHITECTURE "
            "GeneralizedRCNN."
        )
    if _is_a(cfg, RetinaNet):
        _refuse_parts(cfg, name)


def check_built(cfg: CfgNode, model: nn.Module) -> None:
    """As `check_kind`, and for an architecture of the user's own, which only building shows."""
    check_kind(cfg)
    if not any(isinstance(module, ROIHeads) for module in model.modules()):
        _refuse_parts(cfg, cfg.MODEL.META_ARCHITECTURE)


def require_rcnn(cfg: CfgNode, command: str) -> None:
    """Refuse a model that does not detect by running its backbone, RPN and ROI heads in turn."""
    name = cfg.MODEL.META_ARCHITECTURE
    if not _is_a(cfg, GeneralizedRCNN):
        raise InputError(f"{command} needs a two-stage R-CNN, which {name} is not.")
    if META_ARCH_REGISTRY.get(name).inference not in (
        GeneralizedRCNN.inference,
        PanopticFPN.inference,
    ):
        raise InputError(f"{command} cannot follow {name}, which has an `inference` of its own.")


def refuse_rotated(cfg: CfgNode) -> None:
    model = cfg.MODEL
    if (
        model.PROPOSAL_GENERATOR.NAME == "RRPN"
        or model.ANCHOR_GENERATOR.NAME == "RotatedAnchorGenerator"
        or model.ROI_BOX_HEAD.POOLER_TYPE == "ROIAlignRotated"
    ):
        raise InputError(
            "This model has rotated boxes, and Relation R-CNN takes only upright ones."
        )


def class_count_keys(cfg: CfgNode) -> list[str]:
    """The keys that must all hold the number of classes. The model's own is the first."""
    if _is_a(cfg, RetinaNet):
        return ["MODEL.RETINANET.NUM_CLASSES", NUM_CLASSES]
    has_point_head = "NUM_CLASSES" in cfg.MODEL.get("POINT_HEAD", ())
    if has_point_head and cfg.MODEL.SEM_SEG_HEAD.NAME != "PointRendSemSegHead":
        return [NUM_CLASSES, "MODEL.POINT_HEAD.NUM_CLASSES"]
    return [NUM_CLASSES]


def guard_stock_heads() -> None:
    """Make stock models refuse the parts that they would ignore. A second call changes nothing.

    A config without the project's keys passes untouched.
    """
    for kind in _STOCK_FROM_CONFIG:
        kind.from_config = classmethod(_checked_from_config)


def _checked_from_config(cls: type, cfg: CfgNode) -> dict[str, Any]:
    if not issubclass(cls, ROIHeads):
        _refuse_parts(cfg, cls.__name__)
    elif not getattr(cls, "runs_relation_parts", False) and (part := _part_in(cfg)):
        cascade = "Cascade" if issubclass(cls, CascadeROIHeads) else ""
        raise InputError(
            f"{part} cannot run under {cls.__name__}: "
            f"set MODEL.ROI_HEADS.NAME to Relation{cascade}ROIHeads."
        )
    stock = next(kind for kind in _STOCK_FROM_CONFIG if issubclass(cls, kind))
    return _STOCK_FROM_CONFIG[stock](cls, cfg)


def _refuse_parts(cfg: CfgNode, name: str) -> None:
    if part := _part_in(cfg):
        raise InputError(
            f"{name} has no ROI heads, so it cannot use {part}: take that setting out."
        )


def _part_in(cfg: CfgNode) -> str | None:
    """The name of a part that the config switches on and that only relation ROI heads run."""
    if "POSTPROCESSOR" not in cfg.MODEL:
        return None
    if cfg.MODEL.ROI_BOX_HEAD.NAME == "RelationBoxHead":
        return "RelationBoxHead"
    if cfg.MODEL.ROI_BOX_HEAD.get("DEFORMABLE_POOLING"):
        return "MODEL.ROI_BOX_HEAD.DEFORMABLE_POOLING"
    name = cfg.MODEL.POSTPROCESSOR.get("NAME", "NMS")
    return None if name == "NMS" else name


def _is_a(cfg: CfgNode, *kinds: type) -> bool:
    name = cfg.MODEL.META_ARCHITECTURE
    built = META_ARCH_REGISTRY.get(name) if name in META_ARCH_REGISTRY else None
    return isinstance(built, type) and issubclass(built, kinds)
