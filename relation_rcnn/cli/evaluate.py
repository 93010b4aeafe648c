"""Score a detector on a dataset, and report what it got wrong."""

import argparse

from .common import add_class_names_argument, add_data_arguments, add_tile_argument, class_names
from .tuning import lasting_objects


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--output", metavar="DIR", help="default: output/eval")
    add_class_names_argument(parser)
    add_scoring_arguments(parser)


def add_scoring_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--split", help="default: val or, with none, all that was not trained on")
    parser.add_argument(
        "--confidence-threshold",
        type=float,
        metavar="SCORE",
        help="the lowest score that the report counts (default: the best for F1 on validation)",
    )
    add_tile_argument(parser)


def run(args: argparse.Namespace, *, verbose: bool = False, resume: bool = False) -> int:
    with lasting_objects():
        from ..evaluation.eval_run import evaluate
        from ..outputs.console import messages

    flags = "weights data format split output config_file opts tile confidence_threshold"
    keywords = {name: getattr(args, name) for name in flags.split()}
    with messages(verbose=verbose):
        evaluate(**keywords, class_names=class_names(args), resume=resume)
    return 0
