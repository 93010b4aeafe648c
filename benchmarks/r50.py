"""Train the benchmarks' R50-FPN, and upgrade it: python -m benchmarks.r50 --data DIR

The model zoo is not needed. The ResNet-50 is that of facebook/detr-resnet-50, from huggingface.co.
"""

from .detectors import parse_arguments


def main() -> None:
    print(parse_arguments(__doc__).checkpoint("voc5", "r50+upgrade"))


if __name__ == "__main__":
    main()
