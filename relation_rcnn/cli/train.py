"""Fine-tune a detector on a dataset."""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

from .common import add_data_arguments
from .tuning import tune_process


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--resume", action="store_true", help="go on with the run in --output")
    parser.add_argument("--num-gpus", type=int, default=1, help="processes on each machine")
    parser.add_argument("--num-machines", type=int, default=1)
    parser.add_argument("--machine-rank", type=int, default=0)
    parser.add_argument("--dist-url", default="auto", help="tcp://FIRST_MACHINE:PORT")


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    """The flags that Detectron2's own parser lacks."""
    add_data_arguments(parser)
    parser.add_argument("--output", metavar="DIR", help="the run's folder (default: output)")
    parser.add_argument("--epochs", type=float, help="default: by the dataset's size")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--masks", action="store_true", help="also train a mask head on the labels")


def run(args: argparse.Namespace) -> int:
    return in_every_process(partial(train_here, args), args)


def in_every_process(job: Callable[[], object], args: argparse.Namespace) -> int:
    """Run `job` in each of the processes that the flags ask for."""
    from ..training.launch import launch

    processes = args.num_gpus, args.num_machines, args.machine_rank, args.dist_url
    launch(partial(_tuned, job), *processes)
    return 0


def train_here(args: argparse.Namespace, *, verbose: bool = False, **options: Any) -> None:
    """This process's part of the run. `options` are for `train`."""
    from ..outputs.console import messages
    from ..training.train_run import train

    with messages(verbose=verbose):
        train(
            data=args.data,
            format=args.format,
            output=args.output,
            weights=args.weights,
            config_file=args.config_file,
            opts=args.opts,
            epochs=args.epochs,
            seed=args.seed,
            masks=args.masks,
            resume=args.resume,
            **options,
        )


def _tuned(job: Callable[[], object]) -> None:
    tune_process()  # a spawned process starts without its parent's settings
    job()
