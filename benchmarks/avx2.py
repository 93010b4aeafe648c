"""Running a process as if its CPU had nothing newer than AVX2."""

import subprocess
from pathlib import Path

import torch

from .timing import DEVICE


def held_to_avx2(folder: Path) -> dict[str, str] | None:
    """The environment variables for that, or None if there is nothing to hide or no way to.

    It builds avx2_only.c into `folder`.
    """
    if DEVICE != "cpu" or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return None
    if "cpuid_fault" not in Path("/proc/cpuinfo").read_text():
        return None
    source, library = Path(__file__).with_name("avx2_only.c"), folder.resolve() / "avx2_only.so"
    subprocess.run(["gcc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
    return {"LD_PRELOAD": str(library)}
