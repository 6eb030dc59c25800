"""Guard every Accelerator that a script makes, without importing Accelerate before the script does."""

import inspect
import os
import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from typing import Any

from ...compat.patching import intercept
from ...policy.precision import FP32
from ...policy.resolve import resolve_precision
from .. import launch
from .accelerator import AcceleratorRun
from .settings import LAUNCHER_VARIABLE
from .transformers import calling_trainer

_MODULE = "accelerate.accelerator"


def guard_every_accelerator() -> None:
    if _MODULE in sys.modules:
        intercept(sys.modules[_MODULE].Accelerator, "__init__", _construct)
    else:
        sys.meta_path.insert(0, _AfterImport())


class _AfterImport(MetaPathFinder):
    def __init__(self) -> None:
        self._is_asking = False

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _MODULE or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_guard(module: Any) -> None:
                execute(module)
                sys.meta_path.remove(self)
                guard_every_accelerator()

            spec.loader.exec_module = execute_and_guard
        return spec  # type: ignore[no-any-return]


def _construct(proceed: Callable[..., None], accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
    options = launch.options_over({})
    call = inspect.signature(proceed).bind(accelerator, *args, **kwargs)
    given, applied = call.arguments.get("mixed_precision"), None
    if options.precision is not None and _is_at_default(given):
        on_cpu = call.arguments.get("cpu") or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
        wanted = options.precision
        wanted = resolve_precision(wanted, "cpu" if on_cpu else None) if isinstance(wanted, str) else wanted
        if wanted.accelerate and wanted != FP32 and _shared_mode() in (None, wanted.accelerate):
            given = applied = call.arguments["mixed_precision"] = wanted.accelerate
    proceed(*call.args, **call.kwargs)
    AcceleratorRun(accelerator, options, given=given and str(given), applied=applied)


def _is_at_default(given: object) -> bool:
    """`transformers.Trainer` passes on the launcher's "no" as if the script had asked for it."""
    launcher_is_silent = os.environ.get(LAUNCHER_VARIABLE, "no") == "no"
    return launcher_is_silent and (given is None or (given == "no" and calling_trainer() is not None))


def _shared_mode() -> str | None:
    """All accelerators of a process share one state, and a second must not contradict the first."""
    from accelerate.state import AcceleratorState

    return AcceleratorState().mixed_precision if AcceleratorState._shared_state else None
