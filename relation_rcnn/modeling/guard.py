"""Makes stock ROI heads refuse the parts that they would silently ignore.

Building stock heads calls none of this project's code, so the check has to wrap the
`from_config` that they all inherit. A config without the project's keys passes untouched.
"""

from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import ROIHeads
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads

from ..errors import InputError
from .roi_heads import RelationROIHeads

_stock_from_config = ROIHeads.from_config.__func__


def _checked_from_config(cls: type, cfg: CfgNode) -> dict[str, Any]:
    if "POSTPROCESSOR" in cfg.MODEL and not issubclass(cls, RelationROIHeads):
        head, postprocessor = (
            cfg.MODEL.ROI_BOX_HEAD.NAME,
            cfg.MODEL.POSTPROCESSOR.get("NAME", "NMS"),
        )
        if head == "RelationBoxHead" or postprocessor != "NMS":
            part = head if head == "RelationBoxHead" else postprocessor
            cascade = "Cascade" if issubclass(cls, CascadeROIHeads) else ""
            raise InputError(
                f"{part} cannot run under {cls.__name__}: "
                f"set MODEL.ROI_HEADS.NAME to Relation{cascade}ROIHeads."
            )
    return _stock_from_config(cls, cfg)


def guard_stock_heads() -> None:
    """Install the check. A second call changes nothing."""
    ROIHeads.from_config = classmethod(_checked_from_config)
