"""Which of a graph's nodes run in int8."""

import math
from collections.abc import Collection
from typing import TYPE_CHECKING

from ..tracing import TRUNK

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto

HEADS = ("/box_head", "/res5", "/refiner/", "/mask_head", "/keypoint_head")  # in nodes' names
PRODUCTS = ("Gemm", "MatMul")  # these read int8 and write float32; a Conv writes int8 too
FOLLOWERS = ("Relu", "Add", "MaxPool", "Resize")  # in int8, they spare a trip through float32
FEWEST_WEIGHTS = 100_000  # of a head's linear layer; a smaller one gains nothing


def int8_nodes(
    graph: "GraphProto", *, heads: bool = True, float_tensors: Collection[str] = ()
) -> list["NodeProto"]:
    """The convolutions and linear layers, and the nodes that join the convolutions.

    Args:
        heads: whether to go beyond the backbone, the FPN and the RPN's head.
        float_tensors: activations to keep in float32, with the nodes that would round them.
    """
    shapes = {weight.name: weight.dims for weight in graph.initializer}
    rectified = after_relu(graph)
    maps: set[str] = set()  # what convolutions and their followers write
    written: set[str] = set()  # those of them that are in int8
    chosen = []
    for node in graph.node:
        in_trunk = node.name.startswith(TRUNK)
        if not (in_trunk or (heads and any(name in node.name for name in HEADS))):
            continue
        weight = shapes.get(node.input[1]) if len(node.input) > 1 else None
        follows = not written.isdisjoint(_inputs(node))
        if node.op_type in PRODUCTS and weight:
            wanted = in_trunk or math.prod(weight) >= FEWEST_WEIGHTS
        elif node.op_type == "Conv" and weight:
            maps.update(node.output)
            wanted = weight[1] > 1 or follows  # alone, a depthwise one is faster in float32
        elif node.op_type in FOLLOWERS and maps.issuperset(_inputs(node)):
            maps.update(node.output)
            wanted = follows
        else:
            continue
        if wanted and not any(rectified.get(t, t) in float_tensors for t in activations(node)):
            chosen.append(node)
            written.update(maps.intersection(node.output))
    return chosen


def activations(node: "NodeProto") -> list[str]:
    """The tensors that this node needs in int8, apart from its weights."""
    return _inputs(node) + ([] if node.op_type in PRODUCTS else list(node.output))


def after_relu(graph: "GraphProto") -> dict[str, str]:
    """Each ReLU's output, by its input. In int8 they are one tensor, whose range starts at 0."""
    return {node.input[0]: node.output[0] for node in graph.node if node.op_type == "Relu"}


def is_layer(node: "NodeProto") -> bool:
    return node.op_type not in FOLLOWERS


def _inputs(node: "NodeProto") -> list[str]:
    return list(node.input if node.op_type == "Add" else node.input[:1])
