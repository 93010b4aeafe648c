"""What the commands and the scripts share: flags, and how a run ends."""

import argparse
import mimetypes
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence

from .. import MISSING_DETECTRON2
from ..checkpoints.user_modules import imported
from ..data import FORMATS
from ..errors import DETECTRON2_WARNINGS, InputError, Interrupted
from ..name_lists import listed
from .tuning import tune_process

CONFIG_KEY = re.compile(
    r"(MODEL|INPUT|DATASETS|DATALOADER|SOLVER|TEST|GLOBAL)\.\w[\w.]*"
    r"|OUTPUT_DIR|SEED|CUDNN_BENCHMARK|VIS_PERIOD"
)
OWN_KEY = re.compile(r"[A-Z][A-Z0-9_]*(\.[A-Z][A-Z0-9_]*)+")  # in a section of the user's
WEIGHTS_HELP = "a checkpoint, or coco for the model zoo's R50-FPN with 80 classes"


def split_overrides(words: list[str]) -> tuple[list[str], list[str]]:
    """Take out each config key with its value, so that no list of names or inputs swallows them."""
    arguments: list[str] = []
    opts: list[str] = []
    for before, word in zip(["", *words], words):
        is_own = OWN_KEY.fullmatch(word) and not before.startswith("--")
        is_own = is_own and not mimetypes.guess_type(word)[0]  # IMG_1.JPG is a missing input
        is_key = (CONFIG_KEY.fullmatch(word) or is_own) and not os.path.exists(word)
        (opts if is_key or len(opts) % 2 else arguments).append(word)
    return arguments, opts


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", metavar="FILE", help=WEIGHTS_HELP)
    parser.add_argument(
        "--config-file", metavar="FILE", help="default: the checkpoint's own config"
    )
    add_import_argument(parser)
    if parser.get_default("inputs") is None:
        parser.add_argument("opts", nargs="*", metavar="KEY VALUE", help="config overrides")


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file that registers your own parts or datasets; may be repeated",
    )


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="DIR", help="a COCO JSON, YOLO or Pascal VOC dataset")
    parser.add_argument("--format", choices=FORMATS, help="for a folder that holds more than one")


def add_class_names_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--class-names",
        nargs="+",
        metavar="NAMES",
        help="for weights that carry none: a,b,c or a text file with one name a line",
    )


def add_tile_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tile",
        nargs="?",
        type=int,
        const=True,
        metavar="SIDE",
        help="also detect on tiles of SIDE pixels (default: the trained scale; 0 for no tiles)",
    )


def class_names(args: argparse.Namespace) -> list[str] | None:
    return listed(",".join(args.class_names or [])) or None


def guarded(run: Callable[[], int], imports: Sequence[str] = ()) -> int:
    """Run a command, and turn what a user can cause into a message and an exit status.

    Args:
        imports: the user's modules, as `--import` gave them.
    """
    tune_process()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=DETECTRON2_WARNINGS)
            with imported(imports):
                return run()
    except InputError as error:
        message, status = f"Error: {error}", 1
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        message, status = f"Error: {cause}", 1
    except ModuleNotFoundError as error:
        if error.name not in ("detectron2", "torch", "torchvision", "fvcore"):
            raise
        message, status = f"Error: {MISSING_DETECTRON2}", 1
    except Interrupted as stop:
        message, status = str(stop), 128 + stop.signal_number
    except KeyboardInterrupt:
        message, status = "Interrupted.", 130
    print(message, file=sys.stderr)
    return status
