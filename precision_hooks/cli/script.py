"""Run a script or a module as `python` would.

`runpy` takes its `__main__` away again, and does not set `sys.path[0]`; pickling and sibling imports need both.
"""

import builtins
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any

from ..errors import PrecisionValueError

_displaced: list[ModuleType] = []  # our own `__main__` is still running


def prepare(target: str, arguments: list[str], *, is_module: bool) -> Callable[[], None]:
    """Find the code now, so that a wrong name is bad usage. The result runs it."""
    folder = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder
    main, name = _module(target) if is_module else _script(target)

    def run() -> None:
        loader: Any = main.__loader__
        path = str(main.__file__)
        code = loader.get_code(name) if is_module else loader.source_to_code(loader.get_data(path), path)
        sys.argv[:] = [path if is_module else target, *arguments]
        _displaced.append(sys.modules["__main__"])
        main.__name__, main.__dict__["__builtins__"] = "__main__", builtins
        sys.modules["__main__"] = main
        exec(code, vars(main))

    return run


def _script(path: str) -> tuple[ModuleType, str]:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        raise PrecisionValueError(f"cannot read the script {path!r}")
    main = ModuleType("__main__")
    main.__file__ = os.path.abspath(path)
    main.__loader__ = SourceFileLoader("__main__", main.__file__)
    return main, "__main__"


def _module(name: str) -> tuple[ModuleType, str]:
    try:
        spec = find_spec(name)
        if spec is not None and spec.submodule_search_locations is not None:
            spec = find_spec(f"{name}.__main__")
    except (ImportError, ValueError) as error:
        raise PrecisionValueError(f"cannot find the module {name!r}: {error}") from None
    if spec is None or not spec.has_location:
        raise PrecisionValueError(f"cannot find a module {name!r} to run")
    return module_from_spec(spec), spec.name
