"""Training in float16, whose `GradScaler` works on a CPU as it does on a GPU."""

import math

import pytest
import torch
from detectron2.utils.events import EventStorage
from support import config, write_shapes

from relation_rcnn import Trainer
from relation_rcnn.training.solver import build_optimizer
from relation_rcnn.training.step import MixedPrecisionStep


class Regression(torch.nn.Linear):
    def forward(self, x):
        return {"loss": (super().forward(x).float() - 100).square().mean()}


def stepper(optimizer, precision=torch.float16):
    torch.manual_seed(0)
    model, batches = Regression(4, 1), [torch.randn(8, 4)] * 100
    solver = build_optimizer(config({"SOLVER.OPTIMIZER": optimizer, "SOLVER.BASE_LR": 0.01}), model)
    return MixedPrecisionStep(model, batches, solver, precision=precision, max_grad_norm=1000)


def moves(step):
    before = step.model.weight.detach().clone()
    with EventStorage():
        step.run_step()
    return not torch.equal(before, step.model.weight)


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
def test_steps_that_overflow_are_skipped_and_the_rest_equal_float32s(optimizer):
    half, full = stepper(optimizer), stepper(optimizer, torch.float32)
    taken = [moves(half) for _ in range(14)]
    skipped = taken.count(False)
    assert 0 < skipped < 14 and taken == sorted(taken)
    assert half.scaler.get_scale() == 2.0 ** (16 - skipped)
    assert all(moves(full) for _ in range(14 - skipped))
    torch.testing.assert_close(half.model.weight, full.model.weight, rtol=0.01, atol=0.01)


def test_a_gradient_that_no_scale_makes_finite_is_an_error():
    step = stepper("SGD")
    step.model.weight.register_hook(lambda gradient: gradient * math.nan)
    with pytest.raises(FloatingPointError, match="the gradient"):
        for _ in range(40):
            assert not moves(step)


@pytest.mark.filterwarnings("error:Detected call of")
def test_a_run_resumes_with_its_loss_scale_in_any_precision(tmp_path):
    data = write_shapes(tmp_path / "data", (2, 1))

    def resumed(steps, precision="float16"):
        run = {"DATASETS.ROOT": str(data), "OUTPUT_DIR": str(tmp_path / "run")}
        model = {"MODEL.PRECISION": precision, "MODEL.REFINER.ENABLED": False}
        small = {"MODEL.ROI_HEADS.NUM_CLASSES": 2, "INPUT.MIN_SIZE_TRAIN": (32,)}
        torch.manual_seed(0)
        trainer = Trainer(config(run | model | small | {"SOLVER.MAX_ITER": steps}))
        trainer.resume_or_load()
        return trainer

    def scaler(trainer):
        return trainer.state_dict()["_trainer"]["scaler"]

    first = resumed(2)
    weight = first.network.roi_heads.box_head.fc1.weight
    start = weight.detach().clone()
    weight.register_hook(lambda gradient: gradient * math.inf)
    first.train()
    assert scaler(first)["scale"] == 2.0**14 and torch.equal(weight, start)

    second = resumed(10)
    assert scaler(second) == scaler(first)
    second.train()
    assert not torch.equal(second.network.roi_heads.box_head.fc1.weight, start)

    third = resumed(11, "float32")
    third.train()
    assert third.start_iter == 10 and not scaler(third)
    assert all(weights.isfinite().all() for weights in third.network.parameters())
