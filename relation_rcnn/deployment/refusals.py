"""Which models have no ONNX form, and what to set so that they do."""

from detectron2.config import CfgNode
from detectron2.modeling import ROI_HEADS_REGISTRY
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads

from ..errors import InputError
from ..modeling import RelationROIHeads
from ..modeling.guard import require_rcnn


def refuse_unexportable(cfg: CfgNode) -> None:
    """Raise one `InputError` with every reason why this model cannot be exported."""
    require_rcnn(cfg, "export")
    model = cfg.MODEL
    heads, postprocessor = model.ROI_HEADS.NAME, model.POSTPROCESSOR.NAME
    kind = ROI_HEADS_REGISTRY.get(heads)
    cascade = "Cascade" if issubclass(kind, CascadeROIHeads) else ""
    reasons = {
        f"it has {heads}; run upgrade, or set MODEL.ROI_HEADS.NAME Relation{cascade}ROIHeads, "
        "which detect as the stock ones do": not issubclass(kind, RelationROIHeads),
        f"{postprocessor} has no ONNX form; for plain NMS in its place, set "
        "MODEL.POSTPROCESSOR.NAME NMS": postprocessor not in ("NMS", "LearnedNMS"),
        "the file holds boxes only; set MODEL.MASK_ON False": model.MASK_ON,
        "the file holds boxes only; set MODEL.KEYPOINT_ON False": model.KEYPOINT_ON,
        "it has deformable convolutions": any(model.RESNETS.DEFORM_ON_PER_STAGE),
        "it uses test-time augmentation; set TEST.AUG.ENABLED False": cfg.TEST.AUG.ENABLED,
        "MODEL.POSTPROCESSOR.LEARNED_NMS.CANDIDATES_PER_CLASS must be 0": (
            postprocessor == "LearnedNMS" and model.POSTPROCESSOR.LEARNED_NMS.CANDIDATES_PER_CLASS
        ),
    }
    if found := [reason for reason, holds in reasons.items() if holds]:
        raise InputError(f"This model cannot be exported: {'. Also, '.join(found)}.")
