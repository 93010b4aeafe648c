"""Fine-tune a detector on a dataset."""

import argparse
from functools import partial

from .common import add_data_arguments, as_overrides, guarded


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
    parser.add_argument(
        "--masks", action="store_const", const=True, help="also train a mask head on the labels"
    )


def run(args: argparse.Namespace, *, verbose: bool = False) -> int:
    from ..engine.launch import launch

    main = partial(guarded, partial(_train, args, verbose))
    return launch(main, args.num_gpus, args.num_machines, args.machine_rank, args.dist_url)


def _train(args: argparse.Namespace, verbose: bool) -> int:
    from ..engine.console import messages
    from ..engine.training import train

    flags = {name: getattr(args, name) for name in ("data", "format", "output", "seed", "masks")}
    opts = as_overrides(**flags) + args.opts
    with messages(verbose=verbose):
        train(args.config_file, args.weights, opts, epochs=args.epochs, resume=args.resume)
    return 0
