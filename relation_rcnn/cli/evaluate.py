"""Score a detector on a dataset with the COCO evaluator."""

import argparse

from .common import add_class_names_argument, add_data_arguments, as_overrides, class_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--split", help="default: val or, with none, all that was not trained on")
    parser.add_argument("--output", metavar="DIR", help="default: output/eval")
    add_class_names_argument(parser)


def run(args: argparse.Namespace, *, verbose: bool = False, resume: bool = False) -> int:
    from ..evaluation.eval_run import evaluate
    from ..outputs.console import messages

    opts = as_overrides(data=args.data, format=args.format, output=args.output) + args.opts
    with messages(verbose=verbose):
        evaluate(
            args.config_file,
            args.weights,
            opts,
            split=args.split,
            class_names=class_names(args),
            resume=resume,
        )
    return 0
