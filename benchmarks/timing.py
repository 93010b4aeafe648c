"""Timing contenders in turns, so that they share whatever else the machine is doing."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Cost(NamedTuple):
    ms: float
    mb: float  # the peak of the tensors that the call allocates


def now() -> float:
    """The time in seconds, once the GPU has finished."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 5, pause: float = 0.0
) -> dict[str, Cost]:
    """Each contender's median time and peak memory, after a round of warming up.

    Args:
        pause: seconds before each turn, in which another library's threads stop spinning.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            time.sleep(pause)
            start = now()
            run()
            times[name].append(1000 * (now() - start))
    return {
        name: Cost(statistics.median(times[name][1:]), peak_bytes(run) / 1e6)
        for name, run in contenders.items()
    }


def peak_bytes(run: Callable[[], object]) -> int:
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    return peak_cpu_bytes(run)


def peak_cpu_bytes(run: Callable[[], object]) -> int:
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        run()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(accumulate(changes), default=0)


def hardware() -> str:
    if DEVICE == "cuda":
        return f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((s.split(": ")[1] for s in lines if "model name" in s), platform.processor())
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({vectors}), {torch.get_num_threads()} threads, PyTorch {torch.__version__}"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*titles: str) -> None:
    print()
    row(*titles)
    print("|---" * len(titles) + "|")
