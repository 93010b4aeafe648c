"""Which models have no ONNX form, and what to set so that they do."""

from detectron2.config import CfgNode
from detectron2.modeling import (
    META_ARCH_REGISTRY,
    ROI_HEADS_REGISTRY,
    ROI_KEYPOINT_HEAD_REGISTRY,
    ROI_MASK_HEAD_REGISTRY,
    BaseKeypointRCNNHead,
    BaseMaskRCNNHead,
    PanopticFPN,
)
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads

from ..errors import InputError
from ..modeling import RelationROIHeads
from ..modeling.guard import require_rcnn

HEADS = {
    "mask": (ROI_MASK_HEAD_REGISTRY, BaseMaskRCNNHead),
    "keypoint": (ROI_KEYPOINT_HEAD_REGISTRY, BaseKeypointRCNNHead),
}


def refuse_unexportable(cfg: CfgNode) -> None:
    """Raise one `InputError` with every reason why this model cannot be exported."""
    require_rcnn(cfg, "export")
    model = cfg.MODEL
    heads, postprocessor = model.ROI_HEADS.NAME, model.POSTPROCESSOR.NAME
    kind = ROI_HEADS_REGISTRY.get(heads)
    architecture = META_ARCH_REGISTRY.get(model.META_ARCHITECTURE)
    cascade = "Cascade" if issubclass(kind, CascadeROIHeads) else ""
    reasons = {
        f"it has {heads}; run upgrade, or set MODEL.ROI_HEADS.NAME Relation{cascade}ROIHeads, "
        "which detect as the stock ones do": not issubclass(kind, RelationROIHeads),
        f"{postprocessor} has no ONNX form; for plain NMS in its place, set "
        "MODEL.POSTPROCESSOR.NAME NMS": postprocessor not in ("NMS", "LearnedNMS"),
        "the file holds no semantic labels; for the instances alone, set "
        "MODEL.META_ARCHITECTURE GeneralizedRCNN": issubclass(architecture, PanopticFPN),
        "its masks are not its mask head's `layers` on pooled regions; for the boxes alone, set "
        "MODEL.MASK_ON False": model.MASK_ON and not _is_plain(kind, model.ROI_MASK_HEAD, "mask"),
        "its keypoints are not its keypoint head's `layers` on pooled regions; for the boxes "
        "alone, set MODEL.KEYPOINT_ON False": (
            model.KEYPOINT_ON and not _is_plain(kind, model.ROI_KEYPOINT_HEAD, "keypoint")
        ),
        "it has deformable convolutions": any(model.RESNETS.DEFORM_ON_PER_STAGE),
        "it uses test-time augmentation; set TEST.AUG.ENABLED False": cfg.TEST.AUG.ENABLED,
        "MODEL.POSTPROCESSOR.LEARNED_NMS.CANDIDATES_PER_CLASS must be 0": (
            postprocessor == "LearnedNMS" and model.POSTPROCESSOR.LEARNED_NMS.CANDIDATES_PER_CLASS
        ),
    }
    if found := [reason for reason, holds in reasons.items() if holds]:
        raise InputError(f"This model cannot be exported: {'. Also, '.join(found)}.")


def _is_plain(roi_heads: type, head: CfgNode, task: str) -> bool:
    """Whether this head is run as Detectron2's own are, which is how the graph runs it."""
    registry, base = HEADS[task]
    own_steps = issubclass(roi_heads, RelationROIHeads) and any(
        getattr(roi_heads, name) is not getattr(RelationROIHeads, name)
        for name in ("forward_with_given_boxes", f"_forward_{task}")
    )
    stock_forward = registry.get(head.NAME).forward is base.forward
    return stock_forward and bool(head.POOLER_TYPE) and not own_steps
