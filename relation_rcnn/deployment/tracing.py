"""Turning a `WholeDetector` into an ONNX graph."""

import copy
import io
import tempfile
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import torch

from ..inference.exported.onnx_file import INPUT
from .graph_layers import use_graph_layers
from .onnx_graph import WholeDetector
from .operators import DOMAIN, FUNCTIONS, OPSET

if TYPE_CHECKING:
    from onnx import ModelProto

TRACE_SIZE = 480, 360  # width, height
# The names of the backbone's, the FPN's and the RPN head's nodes start with one of these.
TRUNK = ("/backbone/", "/proposal_generator/rpn_head/")


def trace(detector: WholeDetector, image: np.ndarray) -> "ModelProto":
    """The detector's graph, for images of any size. `image` is any BGR photo."""
    import onnx.inliner

    detector = copy.deepcopy(detector)
    use_graph_layers(detector.model)
    shapes: list[list[int]] = []
    detector.register_forward_hook(
        lambda module, inputs, outputs: shapes.extend(list(map(int, x.shape[1:])) for x in outputs)
    )
    file: Any = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the check at other sizes tests what they warn of
        torch.onnx.export(
            detector,
            (torch.from_numpy(cv2.resize(image, TRACE_SIZE)),),
            file,
            input_names=[INPUT],
            output_names=detector.outputs,
            dynamic_axes={INPUT: {0: "height", 1: "width"}}
            | {name: {0: "detections"} for name in detector.outputs},
            opset_version=OPSET,
            custom_opsets={DOMAIN: 1},
            autograd_inlining=False,
            dynamo=False,  # torch.export stops at Detectron2's data-dependent branches
        )
    model = onnx.load_from_string(file.getvalue())
    for output, shape in zip(model.graph.output, shapes):  # the exporter loses some fixed sides
        kind = output.type.tensor_type.elem_type
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, ["detections", *shape]))
    model.functions.extend(map(onnx.parser.parse_function, FUNCTIONS))
    return _simplified(onnx.inliner.inline_local_functions(model))


def _simplified(model: "ModelProto") -> "ModelProto":
    """With constants folded and repeats merged, which a runtime would do again at each start."""
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # Higher levels bring in operators that only ONNX Runtime has.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder) / "model.onnx")
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        model = onnx.load(options.optimized_model_filepath)
    del model.opset_import[:]  # it lists every domain that it knows
    model.opset_import.add(version=OPSET)
    return model
