"""Detect objects in images, folders, videos or a webcam, and draw them."""

import argparse
from pathlib import Path

from ..errors import InputError
from .common import add_class_names_argument, class_names, comma_separated


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="*",
        default=[],
        metavar="INPUT",
        help="images, globs, folders, videos or a camera's number; then KEY VALUE overrides",
    )
    parser.add_argument("--data", metavar="DIR", help="a folder of images, as one more input")
    add_output_arguments(parser)


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--webcam", action="store_true", help="read camera 0 until Ctrl-C")
    parser.add_argument(
        "--output",
        default="output/predict",
        help="a folder, or a file name for a single input (default: %(default)s)",
    )
    parser.add_argument(
        "--confidence-threshold",
        type=float,
        default=0.5,
        metavar="SCORE",
        help="the lowest final score to keep (default: %(default)s)",
    )
    parser.add_argument("--classes", nargs="+", metavar="NAME", help="keep only these classes")
    add_class_names_argument(parser)
    parser.add_argument(
        "--show-relations", action="store_true", help="draw what each detection attended to"
    )
    parser.add_argument("--compare", action="store_true", help="draw the stock result beside ours")


def run(args: argparse.Namespace) -> int:
    return run_on([*args.inputs, args.data] if args.data else args.inputs, args.opts, args)


def run_on(inputs: list[str], opts: list[str], args: argparse.Namespace) -> int:
    if not inputs and not args.webcam:
        raise InputError("No input: name images, folders or videos first, before any flag.")
    if not 0 <= args.confidence_threshold <= 1:
        raise InputError(f"--confidence-threshold is {args.confidence_threshold}; use 0 to 1.")

    from ..inference.detector import Detector
    from ..inference.predict_run import predict
    from ..inference.sources import find_sources
    from ..outputs.console import messages

    with messages():
        sources = find_sources(inputs, Path(args.output), webcam=args.webcam)
        detector = Detector(
            args.weights, args.config_file, opts=opts, class_names=class_names(args)
        )
        failures = predict(
            detector,
            sources,
            Path(args.output),
            threshold=args.confidence_threshold,
            classes=comma_separated(args.classes),
            show_relations=args.show_relations,
            compare=args.compare,
        )
    if failures:
        raise InputError(f"{failures} of {len(sources)} inputs failed.")
    return 0
