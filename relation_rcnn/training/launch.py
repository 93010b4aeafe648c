"""Starting one process a device: by Detectron2's flags or under torchrun, on GPUs or CPUs."""

import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from detectron2.engine.defaults import create_ddp_model
from detectron2.utils import comm
from torch import nn

from ..errors import InputError, Interrupted


def launch(
    main: Callable[[], object],
    per_machine: int = 1,
    num_machines: int = 1,
    machine_rank: int = 0,
    url: str = "auto",
) -> None:
    """Run `main`, which must be picklable, in every process.

    A user's mistake or an interruption in any of them is raised again here.
    """
    if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        per_machine = int(os.environ.get("LOCAL_WORLD_SIZE", world))
        _join(main, "env://", rank, world, per_machine)
        return
    world = per_machine * num_machines
    if world <= 1:
        main()
        return
    if 0 < torch.cuda.device_count() < per_machine:
        raise InputError(f"--num-gpus is {per_machine}, but there are {torch.cuda.device_count()}.")
    if url == "auto":
        if num_machines > 1:
            raise InputError("With several machines, pass --dist-url tcp://FIRST_MACHINE:PORT.")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            url = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    errors = mp.get_context("spawn").SimpleQueue()
    args = main, errors, url, machine_rank * per_machine, world, per_machine
    workers = mp.start_processes(_worker, args, nprocs=per_machine, join=False)

    def forward(number: int, frame: Any) -> None:
        for process in workers.processes:
            if process.is_alive():
                os.kill(process.pid, number)

    previous = {n: signal.signal(n, forward) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        while not workers.join(grace_period=60):  # the first process may still be saving
            pass
    except (mp.ProcessExitedException, mp.ProcessRaisedException):
        if errors.empty():
            raise
        raise errors.get() from None
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def data_parallel(model: nn.Module, **options: Any) -> nn.Module:
    """The model under DDP if there are several processes. Detectron2's own assumes a GPU."""
    on_cpu = {"device_ids": None} if next(model.parameters()).is_cpu else {}
    return create_ddp_model(model, **options | on_cpu)


def _worker(
    local_rank: int,
    main: Callable[[], object],
    errors: Any,
    url: str,
    first_rank: int,
    world: int,
    local: int,
) -> None:
    torch.set_num_threads(max(torch.get_num_threads() // local, 1))
    try:
        _join(main, url, first_rank + local_rank, world, local)
    except (InputError, Interrupted, OSError, KeyboardInterrupt) as error:
        errors.put(error)
        sys.exit(1)


def _join(main: Callable[[], object], url: str, rank: int, world: int, per_machine: int) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(rank % per_machine)
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, init_method=url, rank=rank, world_size=world)
    comm._LOCAL_PROCESS_GROUP, _ = dist.new_subgroups(per_machine)
    try:
        main()
    finally:
        dist.destroy_process_group()
