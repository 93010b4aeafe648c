"""Fitting a refiner to a frozen detector, in memory that does not grow with the data."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..layers.candidates import least_covered
from ..layers.refiner_network import MIN_IOU, refiner_loss, shifted, target_offsets
from ..modeling import BoxRefiner
from ..speed import autocast
from .frozen_detector import CachedPredictions, FrozenDetector, View
from .optimizer import ScheduledAdamW

BOXES_A_VIEW, BATCH = 40, 64
JITTER, JITTERED_SHARE = 0.06, 0.7  # the detector's boxes are too good on its training images
STEP_SIZES = (1.0, 0.85, 0.7, 0.55, 0.4)
MAX_CROP_BYTES = 2**29  # cached at a time


def fit_refiner(
    refiner: BoxRefiner, detector: FrozenDetector, views: Sequence[View], steps: int
) -> None:
    """Fit it in place, from the packaged weights. With no box on any object, it stays unfitted."""
    refiner.load_pretrained()
    network, device = refiner.network.train(), detector.backend.device
    optimizer = ScheduledAdamW(
        list(network.parameters()), steps, learning_rate=5e-4, max_grad_norm=2.0
    )
    precision = detector.backend.precision  # float16 would need a gradient scaler
    precision = torch.float32 if precision == torch.float16 else precision
    done = 0
    for seen, examples in _example_batches(refiner, detector, views):
        due = round(steps * seen / len(views))
        for _ in range(done, due):
            batch = (examples[index] for index in torch.randint(len(examples), [BATCH]).tolist())
            pixels, maps, wanted = (torch.stack(part).to(device) for part in zip(*batch))
            pixels, maps = (crops.to(precision).permute(0, 3, 1, 2) for crops in (pixels, maps))
            with autocast(device, precision):
                correction = network(pixels, network.reduce(maps))
            optimizer.step(refiner_loss(correction, wanted))
        done = due
    refiner.fitted.fill_(done > 0)
    refiner.step_size.fill_(1)
    refiner.eval().requires_grad_(False)


def fit_step_size(refiner: BoxRefiner, detector: FrozenDetector, views: Sequence[View]) -> None:
    """Choose how much of its offsets a fitted refiner applies, by their IoU on held-out views.

    Where the detector is as precise as the labels, a point between its box and the refiner's is
    better than either.
    """
    totals = torch.zeros(len(STEP_SIZES))
    for (_, predictions, target, _), features in detector.outputs(
        views, "Validating", refine=False
    ):
        objects = target.gt_boxes.tensor
        if not len(objects) or not len(predictions.scores):
            continue
        chosen = least_covered(predictions, refiner.threshold)
        with detector.backend.context():
            offsets = refiner.correct(features, predictions.corner, chosen.boxes).offsets
        weights = chosen.scores * (target_offsets(chosen.boxes, objects)[1] > MIN_IOU)
        for index, size in enumerate(STEP_SIZES):
            moved = shifted(chosen.boxes, size * offsets, predictions.corner)
            totals[index] += float(weights @ target_offsets(moved, objects)[1])
    refiner.step_size.fill_(STEP_SIZES[int(totals.argmax())])


def _example_batches(
    refiner: BoxRefiner, detector: FrozenDetector, views: Sequence[View]
) -> Iterator[tuple[int, list[tuple[Tensor, ...]]]]:
    """The number of views seen so far, and the examples from the latest of them, on the CPU.

    An example is a crop of pixels and one of maps, both channels-last, and the wanted offsets.
    """
    examples: list[tuple[Tensor, ...]] = []
    outputs = detector.outputs(views, "Fitting the refiner", refine=False)
    for seen, (image, features) in enumerate(outputs, 1):
        boxes, wanted = _sample_boxes(image)
        if len(boxes):
            crops = refiner.crops(features, image.predictions.corner, boxes)
            cached = (crop.bfloat16().permute(0, 2, 3, 1).contiguous().cpu() for crop in crops)
            examples += zip(*cached, wanted.cpu())
        size = len(examples) * sum(part.nbytes for part in examples[0]) if examples else 0
        if size > MAX_CROP_BYTES or (examples and seen == len(views)):
            yield seen, examples
            examples.clear()


def _sample_boxes(image: CachedPredictions) -> tuple[Tensor, Tensor]:
    """Some of the detector's boxes (R, 4) that lie on objects, and their offsets to those."""
    predictions, objects = image.predictions, image.target.gt_boxes.tensor
    scores, classes = predictions.scores.max(dim=1)
    boxes = predictions.at(torch.arange(len(scores), device=scores.device), classes).boxes
    if not len(objects) or not len(boxes):
        return boxes[:0], boxes[:0]
    chances = (scores.sqrt() * (target_offsets(boxes, objects)[1] > MIN_IOU)).cpu() + 1e-9
    boxes = boxes[torch.multinomial(chances, BOXES_A_VIEW, replacement=True)]
    jitter = JITTER * torch.randn(len(boxes), 4) * (torch.rand(len(boxes), 1) < JITTERED_SHARE)
    boxes = shifted(boxes, jitter.to(boxes), predictions.corner)
    wanted, overlap = target_offsets(boxes, objects)
    return boxes[overlap > MIN_IOU], wanted[overlap > MIN_IOU]
