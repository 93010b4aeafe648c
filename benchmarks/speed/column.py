"""Measures one column in a process of its own, and prints each row as a line of JSON."""

import json
import logging
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path

from . import inference, layers, start_up, training
from .comparison import Comparison
from .models import Model, read_models

# Each takes a model and an empty folder.
FOR_EACH_MODEL: dict[str, Callable[[Model, Path], Iterator[Comparison]]] = {
    "inference": inference.detector,
    "onnx": inference.exported,
    "folder": inference.folder,
    "nms": layers.learned_nms,
    "training": training.step,
}
PARTS = [*FOR_EACH_MODEL, "start-up", "layers"]


def comparisons(models: list[Model], parts: list[str]) -> Iterator[Comparison]:
    for model in models:
        for part in (part for part in FOR_EACH_MODEL if part in parts):
            with tempfile.TemporaryDirectory() as scratch:
                yield from FOR_EACH_MODEL[part](model, Path(scratch))
    if "start-up" in parts:
        with tempfile.TemporaryDirectory() as scratch:
            yield from start_up.predict(models[-1], Path(scratch))
    if "layers" in parts:
        yield from layers.against_the_authors()


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    rows = sys.stdout
    with redirect_stdout(sys.stderr):
        for found in comparisons(read_models(Path(sys.argv[1])), sys.argv[2:]):
            print(json.dumps(found), file=rows)
            print(f"{found.title}: {found.baseline_ms:.1f} ms, {found.ours_ms:.1f} ms", flush=True)


if __name__ == "__main__":
    main()
