#!/usr/bin/env python
"""Train or evaluate Relation R-CNN, with Detectron2's flags and logs."""

import argparse
import sys
from functools import partial

from relation_rcnn import add_relation_config  # noqa: F401  (says how to get a missing Detectron2)
from relation_rcnn.cli import evaluate, train
from relation_rcnn.cli.common import add_class_names_argument, guarded
from relation_rcnn.engine import lazy
from relation_rcnn.engine.launch import launch


def parse_arguments() -> argparse.Namespace:
    from detectron2.engine import default_argument_parser

    parser = default_argument_parser()
    train.add_run_arguments(parser)
    add_class_names_argument(parser)
    parser.add_argument("--weights", metavar="FILE", help="the same as MODEL.WEIGHTS")
    parser.add_argument("--split", help="with --eval-only; default: the validation split")
    return parser.parse_args()


def main(args: argparse.Namespace) -> int:
    if args.config_file.endswith(".py"):
        job = partial(lazy.run, args)
    elif args.eval_only:
        job = partial(evaluate.run, args, verbose=True, resume=args.resume)
    else:
        return train.run(args, verbose=True)
    processes = args.num_gpus, args.num_machines, args.machine_rank, args.dist_url
    return launch(partial(guarded, job), *processes)


if __name__ == "__main__":
    sys.exit(guarded(partial(main, parse_arguments())))
