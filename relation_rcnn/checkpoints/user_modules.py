"""The user's own modules, which register their parts and datasets and define their config keys.

Only `--import` and `imports=` name them. A checkpoint or a config never does: importing runs code.
"""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

from ..errors import InputError
from ..name_lists import comma_separated

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Module = str | os.PathLike[str] | ModuleType
Imports = Module | Sequence[Module]

_modules: ContextVar[tuple[tuple[str, ModuleType], ...]] = ContextVar("modules", default=())


@contextmanager
def imported(modules: Imports) -> Iterator[None]:
    """Import these modules. Within the block, their `add_*_config` functions add to the defaults.

    Args:
        modules: one or several modules, paths of `.py` files and packages, or dotted names, which
            are looked for in the current folder first.
    """
    names = _names_of(modules)
    folders = [os.getcwd(), *(str(path.parent) for path in map(_path_of, names) if path)]
    folders = folders if names else []
    sys.path[:0] = folders
    try:
        token = _modules.set(_modules.get() + tuple((name, _import(name)) for name in names))
        try:
            yield
        finally:
            _modules.reset(token)
    finally:
        for folder in folders:
            if folder in sys.path:
                sys.path.remove(folder)


def importing(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make `function` run with the modules of its keyword `imports` imported."""

    @wraps(function)
    def call(*args: Parameters.args, **keywords: Parameters.kwargs) -> Result:
        modules: Any = keywords.get("imports") or ()
        with imported(modules):
            return function(*args, **keywords)

    return call


def imported_names() -> list[str]:
    """What the enclosing `imported` blocks were given."""
    return [name for name, _ in _modules.get()]


def with_same_imports(job: Callable[[], object]) -> Callable[[], object]:
    """`job` for a spawned process, which starts without its parent's imports."""
    return partial(_run_with, imported_names(), job)


def config_functions() -> list[Callable[[Any], object]]:
    """The imported modules' `add_*_config(cfg)` functions, in order, without this project's."""
    found = (
        value
        for _, module in _modules.get()
        for name, value in vars(module).items()
        if re.fullmatch(r"add_(\w+_)?config", name) and name != "add_relation_config"
    )
    return list(dict.fromkeys(filter(_takes_one_argument, found)))


def _run_with(names: Sequence[str], job: Callable[[], object]) -> object:
    with imported(names):
        return job()


def _names_of(modules: Imports) -> list[str]:
    if isinstance(modules, ModuleType):
        return [modules.__name__]
    if isinstance(modules, os.PathLike):
        return [os.path.abspath(os.path.expanduser(modules))]
    if isinstance(modules, str):
        return [os.path.expanduser(name) for name in comma_separated(modules) or [modules]]
    return [name for module in modules for name in _names_of(module)]


def _path_of(name: str) -> Path | None:
    is_path = name.endswith(".py") or "/" in name or os.sep in name
    return Path(os.path.abspath(name)) if is_path else None


def _import(name: str) -> ModuleType:
    path = _path_of(name)
    dotted = path.name.removesuffix(".py") if path else name
    missing = f"--import {name}: there is no such module, in the current folder or installed."
    if not all(dotted.split(".")) or (path and not path.exists()):
        raise InputError(missing)
    invalidate_caches()
    try:
        module = import_module(dotted)
    except ModuleNotFoundError as error:
        if f"{dotted}.".startswith(f"{error.name}."):
            raise InputError(missing) from None
        raise InputError(f"--import {name} failed: {error}.") from error
    places = [getattr(module, "__file__", None), *getattr(module, "__path__", [])]
    own = path or Path(f"{dotted}.py")
    if own.exists() and not any(place and own.samefile(place) for place in places):
        raise InputError(f"--import {name}: another module is called {dotted}. Rename yours.")
    return module


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    return True
