"""The package's structure: which way imports run, and what importing it may change."""

import ast
import subprocess
import sys
from collections import Counter
from importlib.util import resolve_name

from support import ROOT

PACKAGE = ROOT / "relation_rcnn"
# Each may import only those after it. CONTRIBUTING.md draws the same order.
ORDER = (
    "__main__ cli training upgrading deployment evaluation inference checkpoints speed config "
    "modeling layers kernels data outputs name_lists paths seeding errors"
)
MODULES = sorted(path for path in PACKAGE.rglob("*.py") if path != PACKAGE / "__init__.py")


def imports(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    order = ORDER.split()
    for path in MODULES:
        own = order.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for name in imports(path):
            top, part, *_ = [*name.split("."), ""]
            if top == "relation_rcnn" and part in order:
                assert order.index(part) >= own, f"{path} imports {name}"


def test_the_method_needs_no_detectron2_and_no_private_operator():
    for path in (PACKAGE / "layers").rglob("*.py"):
        assert not any(name.startswith("detectron2") for name in imports(path)), path
        assert "torch.ops" not in path.read_text(encoding="utf-8"), path


def test_folders_are_small_and_no_two_modules_share_a_name():
    named = [path for path in MODULES if not path.stem.startswith("__")]
    assert max(Counter(path.parent for path in named).values()) <= 13
    assert [name for name, n in Counter(path.name for path in named).items() if n > 1] == []


IMPORT_EVERYTHING = """
import importlib, logging, os, pkgutil, random, signal, warnings
import cv2, matplotlib.figure, numpy, torch, detectron2.engine, detectron2.modeling as stock

def state():
    return (
        list(warnings.filters), dict(os.environ), random.getstate(), logging.root.handlers[:],
        numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist(),
        signal.getsignal(signal.SIGINT), stock.ROIHeads.from_config.__func__,
    )

before = state()
import relation_rcnn
for module in pkgutil.walk_packages(relation_rcnn.__path__, "relation_rcnn."):
    importlib.import_module(module.name)
assert state() == before
"""


def test_importing_the_package_changes_nothing_else():
    assert subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], cwd=ROOT).returncode == 0
