"""Create a conda environment with Detectron2 and PyTorch from conda-forge.

Run by the Makefile with py-rattler on the path, so that no conda installation is needed.
"""

import asyncio
import shutil
import subprocess
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


def has_gpu() -> bool:
    smi = shutil.which("nvidia-smi")
    return smi is not None and subprocess.run([smi, "-L"], capture_output=True).returncode == 0


async def create(prefix: Path) -> None:
    build = "cuda" if has_gpu() else "cpu"
    # conda-forge builds Detectron2 for no Python above 3.13, and for the newest PyTorch on 3.12.
    specs = ["python 3.12.*", "pip", f"detectron2 0.6.* {build}*", f"pytorch * {build}*"]
    specs += ["torchvision", "py-opencv"]
    print(f"Installing Detectron2 and PyTorch ({build} builds) into {prefix}", flush=True)
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    # Packages store the prefix in their files: a relative one works from this folder alone.
    asyncio.run(create(Path(sys.argv[1]).resolve()))
