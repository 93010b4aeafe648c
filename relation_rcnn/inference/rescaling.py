"""A model's outputs at the size of the image, with all that has that size put off until needed."""

from typing import Any

from detectron2.modeling import PanopticFPN
from detectron2.modeling.meta_arch.panoptic_fpn import combine_semantic_and_instance_outputs
from detectron2.modeling.postprocessing import detector_postprocess, sem_seg_postprocess
from detectron2.structures import Instances
from torch import Tensor, nn

from ..outputs.box_masks import BoxMasks

Output = dict[str, Any]  # "instances", and whatever else the model gives
UNPASTED = "unpasted_masks"


def defer_masks(model: nn.Module) -> None:
    """From now on, the model leaves its masks as the mask head gives them, for `rescaled`."""
    pastes = isinstance(model, PanopticFPN)  # it needs them, at the size of its own input
    model.get_submodule("roi_heads").register_forward_hook(_copy_masks if pastes else _move_masks)


def rescaled(found: Instances, height: int, width: int) -> Instances:
    """Detections in an image of another size, with their deferred masks as `BoxMasks`."""
    found.get_fields().pop("pred_masks", None)
    found = detector_postprocess(found, height, width)
    if (chances := found.get_fields().pop(UNPASTED, None)) is not None:
        found.pred_masks = BoxMasks(chances[:, 0], found.pred_boxes.tensor, (height, width))
    return found


def in_float32(output: Output) -> Output:
    """The output with no tensor in half precision, in which stock heads give their scores."""
    for fields in (output, output["instances"].get_fields()):
        for name, value in fields.items():
            if isinstance(value, Tensor) and value.is_floating_point():
                fields[name] = value.float()
    return output


def segment(output: Output, model: PanopticFPN) -> None:
    """Make Panoptic FPN's `sem_seg` and `panoptic_seg` for the final `instances`, at their size."""
    found, logits = output["instances"], output["sem_seg"]
    logits = sem_seg_postprocess(logits, logits.shape[1:], *found.image_size)
    output["sem_seg"] = logits
    output["panoptic_seg"] = combine_semantic_and_instance_outputs(
        found,
        logits.argmax(dim=0),
        model.combine_overlap_thresh,
        model.combine_stuff_area_thresh,
        model.combine_instances_score_thresh,
    )


def _copy_masks(heads: nn.Module, inputs: Any, outputs: Any) -> None:
    for found in outputs[0]:
        if found.has("pred_masks"):
            found.set(UNPASTED, found.pred_masks)


def _move_masks(heads: nn.Module, inputs: Any, outputs: Any) -> None:
    _copy_masks(heads, inputs, outputs)
    for found in outputs[0]:
        found.get_fields().pop("pred_masks", None)
