"""Turning a `WholeDetector` into an ONNX graph."""

import io
import warnings
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import torch

from ..inference.onnx_backend import INPUT, OUTPUTS
from .onnx_graph import OPSET, WholeDetector

if TYPE_CHECKING:
    from onnx import ModelProto

TRACE_SIZE = 480, 360  # width, height
# The names of the backbone's, the FPN's and the RPN head's nodes start with one of these.
TRUNK = ("/backbone/", "/proposal_generator/rpn_head/")


def trace(detector: WholeDetector, image: np.ndarray) -> "ModelProto":
    """The detector's graph, for images of any size. `image` is any BGR photo."""
    import onnx

    file: Any = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the check at other sizes tests what they warn of
        torch.onnx.export(
            detector,
            (torch.from_numpy(cv2.resize(image, TRACE_SIZE)),),
            file,
            input_names=[INPUT],
            output_names=OUTPUTS,
            dynamic_axes={INPUT: {0: "height", 1: "width"}}
            | {name: {0: "detections"} for name in OUTPUTS},
            opset_version=OPSET,
            dynamo=False,  # torch.export stops at Detectron2's data-dependent branches
        )
    return onnx.load_from_string(file.getvalue())
