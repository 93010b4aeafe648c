"""Check a dataset: its classes, counts, crowding and every defect."""

import argparse
import json
from pathlib import Path

from ..data import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--data", required=True, help="a dataset's folder, a YOLO data.yaml or a COCO JSON file"
    )
    parser.add_argument(
        "--format",
        choices=FORMATS,
        help="the labels to read where the folder holds more than one kind",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--output",
        default="output/check",
        help="the folder for pictures of sample labels (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    from ..data import inspect_dataset, summary

    if args.config_file or args.weights or args.opts:  # only then is PyTorch worth its import
        from ..checkpoints.settings import Settings

        Settings.for_weights(args.config_file, args.weights, args.opts)
    dataset = inspect_dataset(args.data, args.format)
    if args.json:
        print(json.dumps(summary.summarize(dataset), indent=2))
    else:
        print(summary.as_text(dataset))
    if summary.draw_samples(dataset, Path(args.output)) and not args.json:
        print(f"\nDrew sample labels in {args.output}")
    return int(any(defect.fatal for defect in dataset.defects))
