"""Detect objects in images, folders, videos or a webcam, and draw them."""

import argparse

from ..checkpoints.keywords import is_exported
from ..data.formats import SAVED_FORMATS
from ..name_lists import listed
from .common import add_class_names_argument, add_tile_argument, class_names
from .tuning import lasting_objects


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
    add_tile_argument(parser)
    parser.add_argument(
        "--save-labels",
        choices=SAVED_FORMATS,
        help="also write the images and their detections to OUTPUT/dataset, for you to correct",
    )
    parser.add_argument(
        "--frame-step",
        type=int,
        default=1,
        metavar="N",
        help="save the labels of every Nth frame of a video (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    return run_on([*args.inputs, args.data] if args.data else args.inputs, args.opts, args)


def run_on(inputs: list[str], opts: list[str], args: argparse.Namespace) -> int:
    with lasting_objects():
        from .. import predict

        if not is_exported(args.weights):
            from .. import Detector  # noqa: F401

    predict(
        inputs,
        opts=opts,
        class_names=class_names(args),
        classes=listed(",".join(args.classes or [])),
        weights=args.weights,
        output=args.output,
        config_file=args.config_file,
        confidence_threshold=args.confidence_threshold,
        tile=args.tile,
        save_labels=args.save_labels,
        frame_step=args.frame_step,
        show_relations=args.show_relations,
        compare=args.compare,
        webcam=args.webcam,
    )
    return 0
