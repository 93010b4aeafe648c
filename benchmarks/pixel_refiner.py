"""Remake the refiner's packaged weights: python -m benchmarks.pixel_refiner --data DIR

DIR is a dataset of everyday photos; the model card names the one that was used. No detector is
involved: the network learns to take jittered boxes back to their labels.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from relation_rcnn.cli.tuning import tune_process
from relation_rcnn.data import load_dataset, read_image
from relation_rcnn.layers.crops import crop_pixels
from relation_rcnn.layers.refiner_network import (
    MIN_IOU,
    PIXEL_SIDE,
    RefinerNetwork,
    refiner_loss,
    shifted,
    target_offsets,
)
from relation_rcnn.outputs.console import progress
from relation_rcnn.paths import PIXEL_REFINER
from relation_rcnn.seeding import seeded

STEPS, BATCH, RATE = 8000, 128, 2e-3
IMAGES_AT_ONCE, CROPS_AN_OBJECT, MIN_SIDE = 400, 6, 8


def examples(record: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Crops around an image's jittered objects, and the offsets that undo the jitter."""
    labels = torch.tensor([box["bbox"] for box in record["annotations"]]).reshape(-1, 4)
    objects = torch.cat([labels[:, :2], labels[:, :2] + labels[:, 2:]], dim=1)
    corner = torch.tensor([record["width"], record["height"]]).float()
    boxes = objects[labels[:, 2:].amin(dim=1) > MIN_SIDE].repeat(CROPS_AN_OBJECT, 1)
    spread = 0.02 + 0.13 * torch.rand(len(boxes), 1)
    boxes = shifted(boxes, spread * torch.randn_like(boxes), corner)
    wanted, overlap = target_offsets(boxes, objects)
    image = torch.from_numpy(read_image(record["file_name"])).permute(2, 0, 1)[[2, 1, 0]]
    crops = crop_pixels(image[None].float(), corner, boxes[overlap > MIN_IOU], PIXEL_SIDE)
    return crops.bfloat16(), wanted[overlap > MIN_IOU]


def augmented(crops: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """A batch that may be mirrored, transposed, and have its colours permuted."""
    mirror, transpose, recolor = np.random.rand(3) < (0.5, 0.2, 0.3)
    if mirror:
        crops, wanted = crops.flip(3), wanted[:, [2, 1, 0, 3]] * torch.tensor([-1, 1, -1, 1])
    if transpose:
        crops, wanted = crops.transpose(2, 3), wanted[:, [1, 0, 3, 2]]
    return crops[:, torch.randperm(3)] if recolor else crops, wanted


def pretrain(records: list[dict[str, Any]], steps: int) -> RefinerNetwork:
    """It trains with batch norm, which is then folded into the convolutions."""
    network = RefinerNetwork()
    convs: list[Any] = list(network.convs)
    norms = [nn.BatchNorm2d(conv.out_channels) for conv in convs]
    network.convs = nn.ModuleList(map(nn.Sequential, convs, norms))
    optimizer = torch.optim.AdamW(network.parameters(), RATE, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, RATE, steps, pct_start=0.05, anneal_strategy="linear"
    )
    batches: list[Tensor] = []
    for _ in progress(range(steps), unit="step"):
        if not batches:
            chosen = np.random.permutation(len(records))[:IMAGES_AT_ONCE]
            crops, wanted = (torch.cat(x) for x in zip(*(examples(records[i]) for i in chosen)))
            batches = list(torch.randperm(len(crops))[: len(crops) // BATCH * BATCH].split(BATCH))
        index = batches.pop()
        pixels, offsets = augmented(crops[index], wanted[index])
        with torch.autocast("cpu"):
            correction = network(pixels)
        optimizer.zero_grad()
        refiner_loss(correction, offsets).backward()
        optimizer.step()
        schedule.step()
    network.eval()
    network.convs = nn.ModuleList(map(fuse_conv_bn_eval, convs, norms))
    return network


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, default=PIXEL_REFINER)
    args = parser.parse_args()
    tune_process()
    records = load_dataset(args.data, hold_out="none").splits["train"]
    usable = [r for r in records if any(min(a["bbox"][2:]) > MIN_SIDE for a in r["annotations"])]
    with seeded(0):
        weights = pretrain(usable, STEPS).state_dict()
    torch.save({name: value.half().contiguous() for name, value in weights.items()}, args.output)
    print(f"Wrote {args.output}, from {len(usable):,} images")


if __name__ == "__main__":
    main()
