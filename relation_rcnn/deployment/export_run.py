"""Writing a detector as one ONNX file, which is checked against PyTorch first."""

import io
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import ROI_HEADS_REGISTRY
from detectron2.modeling.roi_heads.cascade_rcnn import CascadeROIHeads
from detectron2.structures import Instances
from torch import nn

from ..checkpoints.building import load_model
from ..checkpoints.format import encode_photos
from ..checkpoints.keywords import AnyPath, Opts, overrides
from ..checkpoints.merging import ConfigSource
from ..checkpoints.provenance import trained_photos
from ..checkpoints.settings import Settings
from ..checkpoints.user_modules import Imports, importing
from ..data import read_image
from ..data.named_splits import Datasets
from ..errors import InputError
from ..inference.headroom import DETECTIONS
from ..inference.onnx_backend import INPUT, OUTPUTS, OnnxBackend, require_onnx
from ..inference.overflow import watch_for_overflow
from ..modeling import RelationROIHeads
from ..modeling.crowds import limits_of, room_for
from ..modeling.guard import require_rcnn
from ..name_lists import Names
from ..outputs.calls import command
from ..outputs.earlier import Earlier
from ..outputs.writing import partial_file
from ..paths import SAMPLE_IMAGE
from .onnx_graph import OPSET, WholeDetector

logger = logging.getLogger(__name__)

TRACE_SIZE, CHECK_SIZES = (480, 360), [(333, 517), (901, 400)]  # width, height


@command
@importing
def export(
    *,
    weights: AnyPath | None = None,
    output: AnyPath = "model.onnx",
    data: AnyPath | None = None,
    format: str | None = None,
    config_file: ConfigSource | None = None,
    opts: Opts = (),
    imports: Imports = (),
    class_names: Names | None = None,
) -> Path:
    """Write a detector as one ONNX file, as `relation-rcnn export` does.

    Args:
        weights: a checkpoint. Default: the config's, or the bundled model.
        output: the file's name.
        data: a dataset, on whose first image the file is checked. Default: a bundled photo.
        format: which labels to read, in a folder that holds more than one kind.
        config_file: a YAML file or a `CfgNode`. Default: the checkpoint's own.
        opts: config overrides, as `["KEY", value, ...]` or a dictionary.
        imports: your own modules, as `--import` takes them.
        class_names: for weights that carry none: a list, "a,b,c" or a text file.

    Returns:
        The file's path.

    Raises:
        InputError: for a mistake in the arguments, or a model that cannot be exported.
    """
    require_onnx()
    import onnx

    output = Path(output)
    if output.suffix.lower() != ".onnx" or output.is_dir():
        raise InputError(f"--output is {output}; it must be a file name that ends in .onnx.")
    opts = [*overrides(opts, data=data, format=format), "MODEL.DEVICE", "cpu"]
    settings = Settings.for_weights(config_file, weights, opts)
    cfg, model, names = load_model(settings, class_names)
    _refuse_unexportable(cfg)
    photo = Datasets(cfg).to_score()[0].records[0]["file_name"] if cfg.DATASETS.ROOT else None
    image = read_image(photo or SAMPLE_IMAGE)
    detector = WholeDetector(cfg, model).eval().requires_grad_(False)

    crowded = 0 if DETECTIONS in settings.overrides else cfg.TEST.DETECTIONS_PER_CROWDED_IMAGE
    with room_for(model, crowded):  # a graph has one set of limits for all images
        graph = onnx.load_from_string(_trace(detector, cv2.resize(image, TRACE_SIZE)))
        onnx.helper.set_model_props(graph, _metadata(settings, model, names))
        onnx.checker.check_model(graph)
        content = graph.SerializeToString()
        compared = _check(content, detector, image)
    earlier = Earlier(output.parent)
    with partial_file(output) as partial:
        partial.write_bytes(content)
        earlier.replace(output, partial)
    verdict = (
        f"It agrees with PyTorch on {compared} detections at {len(CHECK_SIZES)} other image sizes."
        if compared
        else "Like PyTorch, it finds nothing in the check image. For a stronger check, pass --data."
    )
    logger.info("Wrote %s (%.0f MB). %s", output, len(content) / 1e6, verdict)
    earlier.report()
    return output


def _check(content: bytes, detector: WholeDetector, image: np.ndarray) -> int:
    """Hold the graph to PyTorch's results. Returns how many detections were compared."""
    backend = OnnxBackend(content, "The exported graph")
    watch_for_overflow(detector.model)
    compared = 0
    for size in CHECK_SIZES:
        resized = cv2.resize(image, size)
        expected = detector(torch.from_numpy(resized))
        if not _agree(backend.run([resized])[0], *expected):
            raise InputError(
                f"The exported graph disagrees with PyTorch on a {size[0]} x {size[1]} image, so "
                "nothing was written. A part of this model probably fixes the image's size."
            )
        compared += len(expected[0])
    return compared


def _refuse_unexportable(cfg: CfgNode) -> None:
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


def _trace(detector: WholeDetector, image: np.ndarray) -> bytes:
    file: Any = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the check at other sizes tests what they warn of
        torch.onnx.export(
            detector,
            (torch.from_numpy(image),),
            file,
            input_names=[INPUT],
            output_names=OUTPUTS,
            dynamic_axes={INPUT: {0: "height", 1: "width"}}
            | {name: {0: "detections"} for name in OUTPUTS},
            opset_version=OPSET,
            dynamo=False,  # torch.export stops at Detectron2's data-dependent branches
        )
    return file.getvalue()


def _metadata(settings: Settings, model: nn.Module, class_names: list[str]) -> dict[str, str]:
    assert settings.checkpoint is not None
    cfg, limits = settings.cfg, limits_of(model)
    preprocessing = {
        "input": "uint8, height x width x 3, BGR; the graph does all that follows",
        "short_side": cfg.INPUT.MIN_SIZE_TEST,
        "max_long_side": cfg.INPUT.MAX_SIZE_TEST,
        "trained_short_sides": cfg.INPUT.MIN_SIZE_TRAIN,
        "channel_order": cfg.INPUT.FORMAT,
        "pixel_mean": list(cfg.MODEL.PIXEL_MEAN),
        "pixel_std": list(cfg.MODEL.PIXEL_STD),
    }
    return {
        "class_names": json.dumps(class_names),
        "preprocessing": json.dumps(preprocessing),
        "score_threshold": str(cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST),
        "detections_per_image": str(limits["detections_per_image"]),
        "proposals": str(limits["post_nms_topk"]),
        "tile": json.dumps({"ENABLED": cfg.INPUT.TILE.ENABLED, "SIDE": cfg.INPUT.TILE.SIDE}),
        "trained_photos": encode_photos(trained_photos(settings.checkpoint)),
    }


def _agree(
    found: Instances, boxes: torch.Tensor, scores: torch.Tensor, classes: torch.Tensor
) -> bool:
    """Rounding can swap near ties, so nine detections in ten must have a twin."""
    twins = (
        (torch.cdist(boxes, found.pred_boxes.tensor, p=float("inf")) < 1)
        & ((scores[:, None] - found.scores).abs() < 0.02)
        & (classes[:, None] == found.pred_classes)
    )
    most = max(len(boxes), len(found))
    return int(twins.any(dim=1).sum()) >= 0.9 * most - (most > 3)
