"""Writing a detector as one ONNX file, which is checked against PyTorch first."""

import json
import logging
from pathlib import Path

from torch import nn

from ..checkpoints.building import load_model
from ..checkpoints.format import encode_photos
from ..checkpoints.keywords import AnyPath, Opts, overrides
from ..checkpoints.merging import ConfigSource
from ..checkpoints.provenance import open_datasets, trained_photos
from ..checkpoints.settings import Settings
from ..checkpoints.user_modules import Imports, importing
from ..data import read_image
from ..errors import InputError
from ..inference.detector import Detector
from ..inference.headroom import DETECTIONS
from ..inference.onnx_backend import require_onnx
from ..modeling.crowds import limits_of, room_for
from ..name_lists import Names
from ..outputs.calls import command
from ..outputs.earlier import Earlier
from ..outputs.writing import partial_file
from ..paths import SAMPLE_IMAGE
from .graph_check import CHECK_SIZES, check_graph
from .int8.int8_run import Int8Export
from .onnx_graph import WholeDetector
from .refusals import refuse_unexportable
from .tracing import trace

logger = logging.getLogger(__name__)


@command
@importing
def export(
    *,
    weights: AnyPath | None = None,
    output: AnyPath = "model.onnx",
    data: AnyPath | None = None,
    format: str | None = None,
    int8: bool = False,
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
        int8: quantize it. That calibrates on `data`'s training images, and must keep the AP on
            its validation split to within 1.
        config_file: a YAML file or a `CfgNode`. Default: the checkpoint's own.
        opts: config overrides, as `["KEY", value, ...]` or a dictionary.
        imports: your own modules, as `--import` takes them.
        class_names: for weights that carry none: a list, "a,b,c" or a text file.

    Returns:
        The file's path.

    Raises:
        InputError: for a mistake in the arguments, a model that cannot be exported, or one that
            loses too much in int8.
    """
    require_onnx()
    import onnx

    output = Path(output)
    if output.suffix.lower() != ".onnx" or output.is_dir():
        raise InputError(f"--output is {output}; it must be a file name that ends in .onnx.")
    opts = [*overrides(opts, data=data, format=format), "MODEL.DEVICE", "cpu"]
    settings = Settings.for_weights(config_file, weights, opts)
    cfg, model, names = load_model(settings, class_names)
    refuse_unexportable(cfg)
    datasets = open_datasets(settings) if cfg.DATASETS.ROOT or int8 else None
    to_int8 = Int8Export(cfg, datasets, names) if datasets and int8 else None
    photo = datasets.to_score()[0].records[0]["file_name"] if datasets else None
    image = read_image(photo or SAMPLE_IMAGE)
    detector = WholeDetector(cfg, model).eval().requires_grad_(False)

    crowded = 0 if DETECTIONS in settings.overrides else cfg.TEST.DETECTIONS_PER_CROWDED_IMAGE
    with room_for(model, crowded):  # a graph has one set of limits for all images
        graph = trace(detector, image)
        onnx.helper.set_model_props(graph, _metadata(settings, model, names))
        onnx.checker.check_model(graph)
        content = graph.SerializeToString()
        compared = check_graph(content, detector, image)
        if to_int8:
            content = to_int8(graph, output, Detector.from_model(cfg, model, names))
    earlier = Earlier(output.parent)
    with partial_file(output) as partial:
        partial.write_bytes(content)
        earlier.replace(output, partial)
    verdict = (
        f"It agrees with PyTorch on {compared} detections at {len(CHECK_SIZES)} other image sizes."
        if compared
        else "Like PyTorch, it finds nothing in the check image. For a stronger check, pass --data."
    )
    logger.info("Wrote %s (%.0f MB).%s", output, len(content) / 1e6, "" if int8 else f" {verdict}")
    earlier.report()
    return output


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
