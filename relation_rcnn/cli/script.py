"""The command line of train_net.py: Detectron2's flags, and the project's own."""

import argparse
from collections.abc import Callable
from functools import partial

from detectron2.engine import default_argument_parser

from ..training import lazy
from ..training.trainer import Trainer
from . import evaluate, train
from .common import WEIGHTS_HELP, add_class_names_argument, add_import_argument, guarded


def main(trainer_class: type[Trainer] = Trainer) -> int:
    """Train with `trainer_class`, or evaluate, as the flags say. Returns the exit status."""
    parser = default_argument_parser()
    train.add_run_arguments(parser)
    add_class_names_argument(parser)
    parser.add_argument("--weights", metavar="FILE", help=WEIGHTS_HELP)
    add_import_argument(parser)
    evaluate.add_scoring_arguments(parser)
    args = parser.parse_args()
    return guarded(partial(_run, args, trainer_class), args.imports)


def _run(args: argparse.Namespace, trainer_class: type[Trainer]) -> int:
    job: Callable[[], object]
    if args.config_file.endswith(".py"):
        if args.weights:
            args.opts = [f"train.init_checkpoint='{args.weights}'", *args.opts]
        job = partial(lazy.run, args)
    elif args.eval_only:
        job = partial(evaluate.run, args, verbose=True, resume=args.resume)
    else:
        job = partial(train.train_here, args, verbose=True, trainer_class=trainer_class)
    return train.in_every_process(job, args)
