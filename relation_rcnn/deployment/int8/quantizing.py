"""Putting chosen nodes in int8, with ONNX Runtime's quantizer.

The result is in QDQ form: standard operators, which ONNX Runtime joins into channels-last integer
kernels. Activations are unsigned, since signed ones leave most convolutions in float32 on x86.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

from .calibration import Range
from .conversions import place_conversions
from .rounding import rounded_weights
from .selection import PRODUCTS

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto


def quantize(
    model: "ModelProto", nodes: Sequence["NodeProto"], ranges: Mapping[str, Range]
) -> "ModelProto":
    """A copy of the model with these nodes in int8. `ranges` must hold their activations."""
    import onnx

    with _root_logger_kept():
        from onnxruntime.quantization import QDQQuantizer, QuantType, calibrate, quant_utils

        ends = {
            name: (np.float32(each.low), np.float32(each.high)) for name, each in ranges.items()
        }
        typed = onnx.shape_inference.infer_shapes(model)
        quant_utils.add_infer_metadata(typed)  # or it infers them again, through a temporary file
        _round_convolutions(typed.graph, nodes)
        quantizer = QDQQuantizer(
            typed,
            per_channel=True,
            reduce_range=True,  # to rounding.STEPS
            weight_qType=QuantType.QInt8,
            activation_qType=QuantType.QUInt8,
            tensors_range=calibrate.TensorsData(calibrate.CalibrationMethod.MinMax, ends),
            nodes_to_quantize=[node.name for node in nodes],
            nodes_to_exclude=[],
            op_types_to_quantize=list({node.op_type for node in nodes}),
            extra_options={"OpTypesToExcludeOutputQuantization": list(PRODUCTS)},
        )
        result: ModelProto = quantizer.quantize_model()
    place_conversions(result.graph, {node.name for node in nodes})
    del result.graph.value_info[:]
    onnx.helper.set_model_props(result, {each.key: each.value for each in model.metadata_props})
    return result


def _round_convolutions(graph: "GraphProto", nodes: Sequence["NodeProto"]) -> None:
    """Put the nodes' weights on the quantizer's steps, in place, so that it keeps them."""
    from onnx import numpy_helper

    names = {node.input[1] for node in nodes if node.op_type == "Conv"}
    for weight in graph.initializer:
        if weight.name in names and len(weight.dims) == 4:
            rounded = rounded_weights(numpy_helper.to_array(weight))
            weight.CopyFrom(numpy_helper.from_array(rounded, weight.name))


@contextmanager
def _root_logger_kept() -> Iterator[None]:
    """The quantizer logs to the root logger, which would configure one that has no handler."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
