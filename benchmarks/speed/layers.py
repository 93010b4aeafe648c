"""The relation modules and the learned NMS, alone."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from relation_rcnn import Detector
from relation_rcnn.data import read_image
from relation_rcnn.inference.torch_backend import TorchBackend
from relation_rcnn.layers import DuplicateRemoval, RelationModule
from relation_rcnn.layers.geometry import relative_embedding
from relation_rcnn.layers.predictions import Predictions
from relation_rcnn.modeling import LearnedNMS, SoftNMS

from .. import authors, subjects
from ..timing import DEVICE
from .comparison import Comparison, raced
from .models import Model


def learned_nms(model: Model, scratch: Path) -> Iterator[Comparison]:
    """On what the model gives its post-processor. Both take the same candidates."""
    backend, seen = Detector(model.weights).backend, list[Predictions]()
    assert isinstance(backend, TorchBackend)
    learned = backend.model.roi_heads.postprocessor
    with learned.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        backend.detect([backend.prepare(read_image(path)) for path in model.photos])
    soft = SoftNMS(score_threshold=learned.candidate_threshold)
    title = f"{model.name}: `LearnedNMS` on real outputs, against our `SoftNMS`"
    runs = (lambda: list(map(soft, seen))), (lambda: list(map(learned, seen)))
    with torch.inference_mode():
        found = raced(title, *runs, rounds=15, per=len(seen))
    yield found


def against_the_authors() -> Iterator[Comparison]:
    modules = [RelationModule(1024).to(DEVICE) for _ in range(2)]
    features, boxes = torch.randn(1000, 1024, device=DEVICE), subjects.clustered_boxes(1000)

    def plain() -> torch.Tensor:
        x, embedding = features, relative_embedding(boxes, boxes, 64)  # shared, as in their release
        for module in modules:
            x = authors.relation(module, x, embedding)
        return x

    def fast() -> torch.Tensor:
        x = features
        for module in modules:
            x = module(x, boxes)
        return x

    title = "Two relation modules, N = 1,000, against the authors' order"
    yield torch.no_grad()(raced)(title, plain, fast)
    steps = (lambda: plain().sum().backward()), (lambda: fast().sum().backward())
    yield raced("The same, forward and backward", *steps, rounds=3)

    scene, paper = subjects.predictions(1000, 80), DuplicateRemoval(1024).to(DEVICE)
    theirs = partial(authors.duplicate_removal, paper, scene.boxes[:, 0], *scene[1:3])
    ours = partial(LearnedNMS(feature_dim=1024).to(DEVICE).eval(), scene)
    title = "`LearnedNMS` on 1,000 candidates, against the authors' form"
    yield torch.no_grad()(raced)(title, theirs, ours, rounds=9)
