"""Starting one process a device: by Detectron2's flags or under torchrun, on GPUs or CPUs."""

import itertools
import os
import pickle
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from detectron2.engine.defaults import create_ddp_model
from detectron2.utils import comm
from torch import nn
from torch.utils.data import DataLoader

from ..checkpoints.user_modules import with_same_imports
from ..errors import InputError
from .failures import GRACE_SECONDS, FirstFailure

_launches = itertools.count()


def launch(
    main: Callable[[], object],
    per_machine: int = 1,
    num_machines: int = 1,
    machine_rank: int = 0,
    url: str = "auto",
) -> None:
    """Run `main`, which must be picklable, in every process.

    If one fails or is interrupted, all stop, and its error is raised here. Where the caller has
    started the processes and their group, `main` is simply called.
    """
    if dist.is_available() and dist.is_initialized():
        main()
        return
    if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ:
        rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        per_machine = int(os.environ.get("LOCAL_WORLD_SIZE", world))
        _join(main, "env://", rank, world, per_machine, traceback.print_exception)
        return
    world = per_machine * num_machines
    if world <= 1:
        main()
        return
    if url == "auto":
        if num_machines > 1:
            raise InputError("With several machines, pass --dist-url tcp://FIRST_MACHINE:PORT.")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            url = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    with TemporaryDirectory() as folder:
        job = with_same_imports(main)
        args = job, Path(folder), url, machine_rank * per_machine, world, per_machine
        workers = mp.start_processes(_worker, args, nprocs=per_machine, join=False)
        try:
            with _forwarding_signals(workers.processes):
                while not workers.join(grace_period=2 * GRACE_SECONDS):
                    pass
        except mp.ProcessExitedException as ended:
            reports = list(Path(folder).iterdir())
            if ended.signal_name or not reports:  # after a kill, the others only report its loss
                raise
            raise pickle.loads(reports[0].read_bytes()) from None


def with_forked_workers(loader: Any) -> Any:
    """The loader, with workers that start as they did before Python 3.14.

    Its new default, a fork server, would run the user's script again in each worker.
    """
    if mp.get_all_start_methods()[0] == "forkserver" == mp.get_start_method():
        inner = loader
        while inner is not None and not isinstance(inner, DataLoader):  # Detectron2 wraps it
            inner = getattr(inner, "dataset", getattr(inner, "_dataset", None))
        if inner is not None and inner.num_workers and inner.multiprocessing_context is None:
            inner.multiprocessing_context = "fork"
    return loader


def data_parallel(model: nn.Module, **options: Any) -> nn.Module:
    """The model under DDP if there are several processes. Detectron2's own assumes a GPU."""
    on_cpu = {"device_ids": None} if next(model.parameters()).is_cpu else {}
    return create_ddp_model(model, **options | on_cpu)


def highest(number: int, device: torch.device) -> int:
    """The highest of the numbers that the processes give. It pickles nothing."""
    if comm.get_world_size() == 1:
        return number
    numbers = torch.full((1,), number, device=device)
    dist.all_reduce(numbers, dist.ReduceOp.MAX)
    return int(numbers)


@contextmanager
def _forwarding_signals(processes: list[Any]) -> Iterator[None]:
    def forward(number: int, frame: Any) -> None:
        for process in processes:
            if process.is_alive():
                os.kill(process.pid, number)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, forward))
        yield


def _worker(
    local_rank: int,
    main: Callable[[], object],
    reports: Path,
    url: str,
    first_rank: int,
    world: int,
    local: int,
) -> None:
    def report(error: BaseException) -> None:
        (reports / str(local_rank)).write_bytes(pickle.dumps(error))

    torch.set_num_threads(max(torch.get_num_threads() // local, 1))
    try:
        _join(main, url, first_rank + local_rank, world, local, report)
    except (Exception, KeyboardInterrupt) as error:
        report(error)
        sys.exit(1)


def _join(
    main: Callable[[], object],
    url: str,
    rank: int,
    world: int,
    per_machine: int,
    report: Callable[[BaseException], object],
) -> None:
    """Run `main` as one of the group. `report` gets another's error if this process is stuck."""

    def abandon(error: BaseException) -> NoReturn:
        try:
            report(error)
        finally:
            os._exit(1)

    if torch.cuda.is_available():
        if (count := torch.cuda.device_count()) < per_machine:
            raise InputError(f"{per_machine} GPUs were asked for, but this machine has {count}.")
        torch.cuda.set_device(rank % per_machine)
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    # torchrun's store keeps the addresses and errors of its earlier attempts and of earlier calls.
    prefix = f"{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_launches)}"
    # Two connections, since the group's blocks while it waits for another process.
    for_group, for_errors = (
        dist.PrefixStore(prefix, next(dist.rendezvous(url, rank, world))[0]) for _ in range(2)
    )
    dist.init_process_group(backend, store=for_group, rank=rank, world_size=world)
    comm._LOCAL_PROCESS_GROUP, _ = dist.new_subgroups(per_machine)
    with FirstFailure(for_errors, rank, abandon):
        main()
    dist.destroy_process_group()  # never after a failure, when it would wait for the others
