"""Training and evaluating from a LazyConfig with Detectron2's usual keys."""

import argparse
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyConfig, instantiate
from detectron2.engine import SimpleTrainer, default_setup, default_writers, hooks
from detectron2.evaluation import inference_on_dataset, print_csv_format
from detectron2.utils import comm
from torch import nn

from ..checkpoints.format import read_checkpoint
from ..checkpoints.weights import load_for_inference, load_for_training
from ..data.formats.registered import mend_voc_loader
from ..outputs.run_folder import claimed, earlier_run
from ..paths import silence_telemetry
from .launch import data_parallel


def run(args: argparse.Namespace) -> None:
    silence_telemetry()
    mend_voc_loader()
    cfg = LazyConfig.apply_overrides(LazyConfig.load(args.config_file), args.opts)
    with nullcontext() if args.eval_only else claimed(Path(cfg.train.output_dir)):
        _run(cfg, args)


def _run(cfg: Any, args: argparse.Namespace) -> None:
    options = cfg.train
    only_reads = args.eval_only and not args.resume
    last = None if only_reads else earlier_run(Path(options.output_dir), args.resume)
    default_setup(cfg, args)
    model = instantiate(cfg.model).to(options.device)
    if args.eval_only:
        load_for_inference(model, read_checkpoint(last or options.init_checkpoint))
        _test(cfg, model)
        return
    if options.init_checkpoint and not last:
        load_for_training(model, read_checkpoint(options.init_checkpoint))

    cfg.optimizer.params.model = model
    optimizer = instantiate(cfg.optimizer)
    parallel = data_parallel(model, **options.ddp)
    trainer = SimpleTrainer(parallel, instantiate(cfg.dataloader.train), optimizer)
    checkpointer = DetectionCheckpointer(model, options.output_dir, trainer=trainer)
    steps = [hooks.IterationTimer(), hooks.LRScheduler(scheduler=instantiate(cfg.lr_multiplier))]
    if comm.is_main_process():
        steps.append(hooks.PeriodicCheckpointer(checkpointer, **options.checkpointer))
    steps.append(hooks.EvalHook(options.eval_period, partial(_test, cfg, model)))
    if comm.is_main_process():
        writers = default_writers(options.output_dir, options.max_iter)
        steps.append(hooks.PeriodicWriter(writers, options.log_period))
    trainer.register_hooks(steps)
    if last:
        checkpoint = read_checkpoint(last)
        load_for_inference(model, checkpoint)
        trainer.load_state_dict(checkpoint.extra["trainer"])
    trainer.train(trainer.iter + 1 if last else 0, options.max_iter)


def _test(cfg: Any, model: nn.Module) -> dict[str, Any]:
    loader, evaluator = instantiate(cfg.dataloader.test), instantiate(cfg.dataloader.evaluator)
    results = inference_on_dataset(model, loader, evaluator)
    print_csv_format(results)
    return results
