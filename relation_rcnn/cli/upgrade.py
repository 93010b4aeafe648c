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

    flags = "weights", "data", "format", "output", "config_file", "opts", "steps", "seed"
    upgrade(**{name: getattr(args, name) for name in flags}, class_names=class_names(args))
    return 0
