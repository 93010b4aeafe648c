"""Fit the refiner and the learned NMS to a trained detector, which stays frozen."""

import argparse

from .common import add_class_names_argument, add_data_arguments, as_overrides, class_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument(
        "--output", metavar="DIR", default="output/upgrade", help="default: %(default)s"
    )
    parser.add_argument("--seed", type=int)
    parser.add_argument("--steps", type=int, help="for each part; default: by the dataset's size")
    add_class_names_argument(parser)


def run(args: argparse.Namespace) -> int:
    from ..outputs.console import messages
    from ..upgrading.upgrade_run import upgrade

    flags = {name: getattr(args, name) for name in ("data", "format", "output", "seed")}
    opts = as_overrides(**flags) + args.opts
    with messages():
        upgrade(args.config_file, args.weights, opts, class_names(args), args.steps)
    return 0
