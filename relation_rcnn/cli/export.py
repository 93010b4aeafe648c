"""Write a detector as one ONNX file, from image to final boxes."""

import argparse

from .common import add_class_names_argument, add_data_arguments, class_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", default="model.onnx", help="default: %(default)s")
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
        config_file=args.config_file,
        opts=args.opts,
        class_names=class_names(args),
    )
    return 0
