"""Write a detector as one ONNX file, from image to final boxes."""

import argparse

from .common import add_class_names_argument, add_data_arguments, class_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", default="model.onnx", help="default: %(default)s")
    parser.add_argument(
        "--int8",
        action="store_true",
        help="quantize on --data's training images; refuses to lose over 1 AP on its val split",
    )
    add_data_arguments(parser)
    add_class_names_argument(parser)
    parser.epilog = "The file is checked against PyTorch on a photo, or on an image from --data."


def run(args: argparse.Namespace) -> int:
    from ..deployment.export_run import export

    export(
        weights=args.weights,
        output=args.output,
        data=args.data,
        format=args.format,
        int8=args.int8,
        config_file=args.config_file,
        opts=args.opts,
        class_names=class_names(args),
    )
    return 0
