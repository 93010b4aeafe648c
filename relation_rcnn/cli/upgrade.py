"""Fit the refiner and the learned NMS to a trained detector, which stays frozen."""

import argparse

from .common import add_class_names_argument, add_data_arguments, class_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument(
        "--output", metavar="DIR", default="output/upgrade", help="default: %(default)s"
    )
    parser.add_argument("--seed", type=int)
    parser.add_argument("--steps", type=int, help="for each part; default: by the dataset's size")
    add_class_names_argument(parser)


def run(args: argparse.Namespace) -> int:
    from ..upgrading.upgrade_run import upgrade

    upgrade(
        weights=args.weights,
        data=args.data,
        format=args.format,
        output=args.output,
        config_file=args.config_file,
        opts=args.opts,
        steps=args.steps,
        seed=args.seed,
        class_names=class_names(args),
    )
    return 0
