"""Dequantizing as late and as little as possible.

The quantizer gives each reader of a tensor the whole of it, rounded and back in float32. But a
shape can be read from the integers, the pooler needs only the windows under its boxes, and one
float32 node can read what another wrote. Left to move conversions towards a loop by itself, ONNX
Runtime also aborts the process.
"""

import copy
import itertools
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from .selection import PRODUCTS

if TYPE_CHECKING:
    from onnx import GraphProto, NodeProto

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
# These pick or move the values of their first input, so they work on the integers as well.
MOVES = ("Flatten", "Gather", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def place_conversions(graph: "GraphProto", int8_names: Collection[str]) -> None:
    """Rewrite the quantizer's graph in place, in running order. The named nodes are in int8."""
    _Placer(graph, int8_names).rewrite(graph)


class _Placer:
    def __init__(self, graph: "GraphProto", int8_names: Collection[str]) -> None:
        self._int8_names, self._numbers = int8_names, itertools.count()
        nodes = [copy.deepcopy(node) for node in graph.node]
        self._quantizers = {node.input[0]: node for node in nodes if node.op_type == QUANTIZE}
        # The integers, scale and zero point behind each name of a float32 tensor.
        self._dequantizers = {node.output[0]: node for node in nodes if node.op_type == DEQUANTIZE}
        self._unrounded: dict[str, str] = {}
        in_int8 = (n for n in nodes if n.name in int8_names and n.op_type not in PRODUCTS)
        written = {node.output[0] for node in in_int8}
        originals = {node.output[0]: name for name, node in self._quantizers.items()}
        for name, node in list(self._dequantizers.items()):
            if (original := originals.get(node.input[0])) in written:
                self._dequantizers[original] = node  # a loop's body still reads it by this name
            elif original:
                self._unrounded[name] = original

    def rewrite(self, graph: "GraphProto") -> None:
        ordered: list[NodeProto] = []
        for node in map(copy.deepcopy, graph.node):
            if node.op_type not in (QUANTIZE, DEQUANTIZE):
                ordered += self._with_conversions(node)
        for output in graph.output:
            if output.name in self._dequantizers:
                ordered.append(self._dequantizer(output.name, output.name))
        del graph.node[:]
        graph.node.extend(ordered)

    def _with_conversions(self, node: "NodeProto") -> Iterator["NodeProto"]:
        in_float = node.name not in self._int8_names
        for index, name in enumerate(list(node.input)):
            if not (source := self._dequantizers.get(name)):
                continue
            if in_float and name in self._unrounded:
                node.input[index] = self._unrounded[name]
            elif in_float and node.op_type == "Shape":
                node.input[index] = source.input[0]
            elif in_float and self._may_move(node, source):
                node.input[index], moved = source.input[0], copy.deepcopy(source)
                self._dequantizers[node.output[0]] = moved
                node.output[0] = moved.input[0] = f"{node.output[0]}/integers"
            else:
                node.input[index] = f"{name}/{next(self._numbers)}"
                yield self._dequantizer(name, node.input[index])
        for attribute in node.attribute:
            if attribute.HasField("g"):
                self.rewrite(attribute.g)
        yield node
        yield from (self._quantizers[name] for name in node.output if name in self._quantizers)

    def _may_move(self, node: "NodeProto", source: "NodeProto") -> bool:
        per_channel = any(attribute.name == "axis" for attribute in source.attribute)
        return node.op_type in MOVES and not (per_channel or node.output[0] in self._quantizers)

    def _dequantizer(self, name: str, output: str) -> "NodeProto":
        node = copy.deepcopy(self._dequantizers[name])
        node.name = node.output[0] = output
        return node
