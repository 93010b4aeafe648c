"""From a float32 graph to the int8 one that quantizes the most and keeps the AP."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from detectron2.config import CfgNode

from ...data.named_splits import Datasets
from ...errors import InputError
from ...inference.detector import Detector
from ...outputs.console import progress
from .calibration import Range, calibrate, calibration_records, pixels_of
from .quantizing import quantize
from .selection import activations, after_relu, int8_nodes, is_layer
from .validation import Scores, Validation, milliseconds, open_exported

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto

logger = logging.getLogger(__name__)

MOST_LOSS = 1.0  # AP
# Tried in turn: whether the heads are in int8, and the share of activations that stay in float32.
ATTEMPTS = [(True, 0.0), (False, 0.1), (False, 0.3), (False, 0.6)]
TIMED_IMAGES = 5
LEAST_GAIN = 1.1  # a smaller ratio of times is within the noise of so few images


class Int8Export:
    """Quantizes a model's graph. Making one checks the data, before the long work starts."""

    def __init__(self, cfg: CfgNode, datasets: Datasets, class_names: list[str]) -> None:
        if not (cfg.DATASETS.ROOT or (cfg.DATASETS.TRAIN and cfg.DATASETS.TEST)):
            raise InputError(
                "--int8 needs --data DIR: it calibrates on the training images, and checks the AP "
                "on the validation split."
            )
        self._validation = Validation(cfg, datasets, class_names)
        self._records = calibration_records(datasets.train(boxes_only=True), cfg.INPUT)
        self._unit = "window" if cfg.INPUT.TILE.ENABLED else "image"

    def __call__(self, model: "ModelProto", output: Path, checkpoint: Detector) -> bytes:
        """The int8 file's content. Its AP, size and time are printed beside the float32 file's.

        Args:
            output: where the caller will write it.
            checkpoint: the model in PyTorch, which is timed too.

        Raises:
            InputError: if no choice of layers keeps the AP.
        """
        original = open_exported(model.SerializeToString(), output)
        before = self._baseline(original)
        every = int8_nodes(model.graph)
        ranges = self._calibrate(model, every)
        for nodes in _choices(model.graph, ranges):
            content = quantize(model, nodes, ranges).SerializeToString()
            detector = open_exported(content, output)
            after = self._validation.scores(detector)
            layers = sum(map(is_layer, nodes)), sum(map(is_layer, every))
            logger.info("With %d of %d layers in int8: %s.", *layers, _listed(after))
            if all(before[name] - after[name] <= MOST_LOSS for name in before):
                rows = {"float32": (before, model.ByteSize()), "int8": (after, len(content))}
                self._report(rows, [original, detector, checkpoint])
                return content
            logger.info("That loses more than %g AP.", MOST_LOSS)
        raise InputError(
            f"No choice of layers in int8 stays within {MOST_LOSS:g} AP of float32 on "
            f"{self._validation.label}, so nothing was written. Export without --int8."
        )

    def _baseline(self, original: Detector) -> Scores:
        label, scores = self._validation.label, self._validation.scores(original)
        if not all(ap > MOST_LOSS for ap in scores.values()):
            raise InputError(
                f"In float32, the model has {_listed(scores)} on {label}, which is too low to show "
                f"a loss of {MOST_LOSS:g}. Pass --data that is like what it was trained on."
            )
        logger.info("In float32, on %s: %s.", label, _listed(scores))
        return scores

    def _calibrate(self, model: "ModelProto", nodes: list["NodeProto"]) -> dict[str, Range]:
        logger.info("Calibrating on %d training %ss.", len(self._records), self._unit)
        tensors = dict.fromkeys(tensor for node in nodes for tensor in activations(node))
        records = progress(self._records, desc="Calibrating", unit=self._unit, leave=False)
        return calibrate(model, tensors, pixels_of(records))

    def _report(self, rows: dict[str, tuple[Scores, int]], detectors: list[Detector]) -> None:
        times = milliseconds(detectors, list(pixels_of(self._records[:TIMED_IMAGES])))
        table = [["", *rows["int8"][0], "MB", f"ms per {self._unit}"]]
        for (name, (scores, size)), time in zip(rows.items(), times):
            table.append([name, *(f"{x:.1f}" for x in (*scores.values(), size / 1e6, time))])
        widths = [max(map(len, column)) for column in zip(*table)]
        logger.info("\n".join("  ".join(map(str.rjust, row, widths)) for row in table))
        threads = torch.get_num_threads()
        here = f"On this machine, with {threads} thread{'s' * (threads > 1)}, int8 is"
        float32, int8, pytorch = times
        rivals = {"the float32 file": float32, "the checkpoint in PyTorch": pytorch}
        for name, time in rivals.items():
            if time >= LEAST_GAIN * int8:
                logger.info("%s %.1f times as fast as %s.", here, time / int8, name)
            else:
                logger.warning("%s no faster than %s (%.1f ms).", here, name, time)


def _choices(graph: "GraphProto", ranges: dict[str, Range]) -> Iterator[list["NodeProto"]]:
    """Ever fewer nodes for int8. The activations that it rounds most coarsely are spared first."""
    rectified, last = after_relu(graph), None
    unseen = {t for node in int8_nodes(graph) for t in activations(node)} - set(ranges)
    for heads, share in ATTEMPTS:
        tensors = (t for node in int8_nodes(graph, heads=heads) for t in activations(node))
        ranked = [t for t in dict.fromkeys(tensors) if t in ranges and t not in rectified]
        ranked.sort(key=lambda tensor: -ranges[tensor].coarseness)
        spared = unseen.union(ranked[: round(share * len(ranked))])
        nodes = int8_nodes(graph, heads=heads, float_tensors=spared)
        if nodes and nodes != last:
            yield nodes
        last = nodes


def _listed(scores: Scores) -> str:
    return ", ".join(f"{name} {ap:.1f}" for name, ap in scores.items())
