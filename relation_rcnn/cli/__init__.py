"""The `relation-rcnn` command. Each subcommand imports its heavy parts only when it runs."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import NoReturn

from . import check, evaluate, export, predict, train, upgrade
from .common import add_shared_arguments, guarded, split_overrides
from .deferred_compiler import defer_compiler
from .tuning import run_and_exit_quickly

COMMANDS = {
    "predict": predict,
    "train": train,
    "eval": evaluate,
    "check": check,
    "upgrade": upgrade,
    "export": export,
}


def program() -> NoReturn:
    """The whole process: run the command line, and exit with its status."""
    command, args = _parse(sys.argv[1:])
    if command is predict and not args.imports:  # a user's module may leave files open, or compile
        defer_compiler()
        run_and_exit_quickly(partial(_run, command, args))
    sys.exit(_run(command, args))


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    return _run(*_parse(list(sys.argv[1:] if argv is None else argv)))


def _run(command: ModuleType, args: argparse.Namespace) -> int:
    return guarded(partial(command.run, args), args.imports)


def _parse(words: list[str]) -> tuple[ModuleType, argparse.Namespace]:
    parser = argparse.ArgumentParser(
        prog="relation-rcnn", description="Relation Networks for Object Detection, on Detectron2."
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").splitlines()[0]
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        module.add_arguments(subparser)
        add_shared_arguments(subparser)
    # In two steps, because argparse cannot mix flags into positionals under a subcommand.
    if not words or words[0] not in COMMANDS:
        parser.parse_args(words[:1])
    arguments, opts = split_overrides(words[1:])
    args = subparsers.choices[words[0]].parse_intermixed_args(arguments)
    args.opts = opts + getattr(args, "opts", [])
    return COMMANDS[words[0]], args
