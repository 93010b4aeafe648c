"""The range of each activation, over a fixed number of training images."""

import copy
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode

from ...data.named_splits import Split
from ...inference.exported.onnx_file import INPUT
from ...inference.tiles.windows import Record, random_window, read_window
from ...seeding import seeded

if TYPE_CHECKING:
    from onnx import ModelProto

IMAGES = 32
QUANTILE = 0.75  # of the images' extremes, so that one odd image does not coarsen every step
STATISTICS = ("ReduceMin", "ReduceMax", "ReduceL1", "Size")


class Range(NamedTuple):
    """An activation's lowest and highest value, which hold 0 between them, and its mean size."""

    low: float
    high: float
    magnitude: float

    @property
    def coarseness(self) -> float:
        """One of its 255 steps, as a share of its mean size. Outliers make this large."""
        return (self.high - self.low) / 255 / self.magnitude if self.magnitude else 0.0


def calibration_records(splits: Sequence[Split], options: CfgNode) -> list[Record]:
    """A seeded sample of the images or, for a model that runs on tiles, of their windows."""
    records = [record for split in splits for record in split.records]
    with seeded(0):
        order = np.random.permutation(len(records))
        sample = np.resize(order, IMAGES) if options.TILE.ENABLED else order[:IMAGES]
        return [random_window(records[index], options) for index in sample]


def pixels_of(records: Iterable[Record]) -> Iterator[np.ndarray]:
    """The records' images or windows, one at a time, as the graph takes them."""
    return (np.ascontiguousarray(read_window(record)) for record in records)


def calibrate(
    model: "ModelProto", tensors: Collection[str], images: Iterable[np.ndarray]
) -> dict[str, Range]:
    """The tensors' ranges. One that is empty for every image, as a head's can be, has none.

    The graph reduces each tensor as soon as it is made, so this needs the memory of one detection.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = torch.get_num_threads()
    # These two make it run the nodes in their order, and not the reductions last.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    content = _with_statistics(model, tensors).SerializeToString()
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    outputs = [f"{tensor}/{name}" for tensor in tensors for name in STATISTICS]
    found = np.array([session.run(outputs, {INPUT: image}) for image in images], np.float64)
    ranges = {}
    for tensor, rows in zip(tensors, found.reshape(len(found), len(tensors), -1).swapaxes(0, 1)):
        low, high, total, size = rows[(rows[:, 3] > 0) & np.isfinite(rows).all(axis=1)].T
        if len(size):
            ends = min(np.quantile(low, 1 - QUANTILE), 0), max(np.quantile(high, QUANTILE), 0)
            ranges[tensor] = Range(*ends, total.sum() / size.sum())
    return ranges


def _with_statistics(model: "ModelProto", tensors: Collection[str]) -> "ModelProto":
    from onnx import helper

    probed, wanted = copy.deepcopy(model), set(tensors)
    del probed.graph.node[:]
    for node in model.graph.node:
        probed.graph.node.append(node)
        for tensor in filter(wanted.__contains__, node.output):
            for name in STATISTICS:
                output, keep = f"{tensor}/{name}", None if name == "Size" else 0
                probed.graph.node.append(helper.make_node(name, [tensor], [output], keepdims=keep))
                probed.graph.output.append(helper.make_empty_tensor_value_info(output))
    return probed
