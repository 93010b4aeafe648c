"""`Trainer`, used and subclassed as Detectron2's `DefaultTrainer` is."""

import random
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from detectron2.data import DatasetMapper
from detectron2.engine import HookBase
from detectron2.evaluation import COCOEvaluator
from detectron2.utils import comm
from support import SMALL_INPUT, TINY, config, words, write_shapes

from relation_rcnn import InputError, Trainer
from relation_rcnn.data import loading
from relation_rcnn.paths import BUNDLED_MODEL
from relation_rcnn.training.launch import launch
from relation_rcnn.training.train_run import train


def tiny(data, output, steps):
    run = {"DATASETS.ROOT": str(data), "OUTPUT_DIR": str(output), "SOLVER.MAX_ITER": steps}
    model = {"MODEL.WEIGHTS": BUNDLED_MODEL, "MODEL.ROI_HEADS.NUM_CLASSES": 2}
    return config(SMALL_INPUT | run | model | {"SOLVER.WARMUP_ITERS": 5}, TINY, narrow=False)


class Counter(HookBase):
    steps = 0

    def after_step(self):
        self.steps += 1


class Own(Trainer):
    mapped = 0

    @classmethod
    def build_mapper(cls, cfg):
        stock = DatasetMapper(cfg, is_train=True)

        def mapper(record):
            cls.mapped += 1
            return stock(record)

        return mapper

    @classmethod
    def build_optimizer(cls, cfg, model):
        return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 4e-4)

    @classmethod
    def build_evaluator(cls, cfg, dataset_name):
        return COCOEvaluator(dataset_name, use_fast_impl=False)

    def build_hooks(self):
        self.counter = Counter()
        return [*super().build_hooks(), self.counter]


def test_a_subclass_brings_its_own_parts_and_resumes(shapes, tmp_path):
    trainer = Own(tiny(shapes, tmp_path, 40))
    trainer.resume_or_load(resume=False)
    trainer.train()
    assert (trainer.counter.steps, Own.mapped) == (40, 80)
    assert trainer.validation.results["bbox"]["AP50"] > 50

    again = Own(tiny(shapes, tmp_path, 42))
    with pytest.raises(InputError, match="earlier run"):
        again.resume_or_load(resume=False)
    again.resume_or_load()
    again.train()
    assert type(again.optimizer) is torch.optim.Adam and again.counter.steps == 2
    assert {int(state["step"]) for state in again.optimizer.state.values()} == {42}


def test_the_schedule_says_that_a_subclass_may_replace_the_optimizer(shapes, tmp_path, capsys):
    with patch("relation_rcnn.training.train_run._run"):
        for trainer in (Trainer, Own):
            train(data=shapes, output=tmp_path, config_file=TINY, trainer_class=trainer)
            printed = capsys.readouterr().out
            assert "at a peak learning rate" in printed
            assert ("unless the trainer's build_optimizer" in printed) == (trainer is Own)


def test_a_run_leaves_the_callers_random_numbers_alone(shapes, tmp_path):
    def state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = state()
    run = {"DATASETS.ROOT": shapes, "OUTPUT_DIR": tmp_path, "SOLVER.MAX_ITER": 1}
    train(config_file=TINY, opts=words(SMALL_INPUT | run))
    assert state() == before


def train_and_save_each_rank(cfg, folder):
    torch.manual_seed(comm.get_rank())
    with patch.object(loading, "check_split", wraps=loading.check_split) as check:
        trainer = Trainer(cfg)
    assert check.called == comm.is_main_process()
    trainer.resume_or_load()
    start = trainer.network.roi_heads.box_head.fc1.weight.detach().clone()
    steps = []  # at which a pickled `all_gather` ran
    gather = comm.all_gather
    with patch.object(
        comm, "all_gather", lambda *a, **k: steps.append(trainer.iter) or gather(*a, **k)
    ):
        trainer.train()
    assert set(steps) == {trainer.max_iter - 1}
    end = trainer.network.roi_heads.box_head.fc1.weight.detach().clone()
    torch.save((trainer.network.state_dict(), (end - start).norm()), folder / f"{comm.get_rank()}")


def test_two_processes_end_with_the_same_weights(tmp_path):
    cfg = tiny(write_shapes(tmp_path / "data", (4, 2)), tmp_path / "run", 3)
    launch(partial(train_and_save_each_rank, cfg, tmp_path), 2)
    (first, moved), (second, _) = (torch.load(tmp_path / rank) for rank in "01")
    assert moved > 0
    torch.testing.assert_close(first, second, rtol=0, atol=0)
