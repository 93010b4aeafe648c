#!/usr/bin/env python
"""Detect objects and draw them, with the flags of Detectron2's demo."""

import argparse
import sys

from relation_rcnn.cli.common import add_import_argument, guarded
from relation_rcnn.cli.predict import add_output_arguments, run_on


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config-file", metavar="FILE", help="default: the checkpoint's own")
    parser.add_argument(
        "--weights", metavar="FILE", help="a checkpoint, or coco; default: the bundled model"
    )
    parser.add_argument("--input", nargs="+", default=[], help="images, globs or folders")
    parser.add_argument("--video-input", nargs="+", default=[], help="video files")
    add_import_argument(parser)
    add_output_arguments(parser)
    parser.add_argument(
        "--opts", nargs=argparse.REMAINDER, default=[], help="KEY VALUE config overrides"
    )
    args = parser.parse_args()
    return guarded(lambda: run_on(args.input + args.video_input, args.opts, args), args.imports)


if __name__ == "__main__":
    sys.exit(main())
