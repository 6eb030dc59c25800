"""Guard one Accelerator, or every one that a script makes."""

import inspect
import os
from collections.abc import Callable
from typing import Any

from ...compat.patching import PROCESS
from ...compat.walk import derives_from
from ...errors import PrecisionValueError
from ...policy.precision import FP32
from ...policy.resolve import resolve_precision
from .. import launched
from ..handle import GuardHandle
from .settings import LAUNCHER_VARIABLE
from .trainer_calls import StandingGuard
from .transformers import calling_trainer


def guard_accelerator(accelerator: Any, **options: Any) -> GuardHandle:
    """Guard an `Accelerator`. Call it before `prepare`; docs/options.md describes the options.

    The result has `.report` and `close()`, and is a `with` block. Guarding the accelerator again replaces the guard.
    """
    parsed = launched.options_over(options)
    if not derives_from(type(accelerator), "Accelerator") or not hasattr(accelerator, "prepare"):
        raise PrecisionValueError(
            f"guard_accelerator needs an accelerate.Accelerator, not {type(accelerator).__name__}"
        )
    return StandingGuard(accelerator, parsed).handle


def guard_every_accelerator() -> None:
    """Without importing Accelerate before the script does."""
    PROCESS.when_imported(
        "accelerate.accelerator", lambda module: PROCESS.intercept(module.Accelerator, "__init__", _construct)
    )


def _construct(proceed: Callable[..., None], accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
    launched.claim()
    options = launched.options_over({})
    call = inspect.signature(proceed).bind(accelerator, *args, **kwargs)
    given, applied = call.arguments.get("mixed_precision"), False
    if options.precision is not None and _is_at_default(given):
        on_cpu = call.arguments.get("cpu") or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
        wanted = options.precision
        wanted = resolve_precision(wanted, "cpu" if on_cpu else None) if isinstance(wanted, str) else wanted
        if wanted.accelerate and wanted != FP32 and _shared_mode() in (None, wanted.accelerate):
            given = call.arguments["mixed_precision"] = wanted.accelerate
            applied = True
    proceed(*call.args, **call.kwargs)
    StandingGuard(accelerator, options, given=given and str(given), is_applied=applied)


def _is_at_default(given: object) -> bool:
    """`transformers.Trainer` passes on the launcher's "no" as if the script had asked for it."""
    launcher_is_silent = os.environ.get(LAUNCHER_VARIABLE, "no") == "no"
    return launcher_is_silent and (given is None or (given == "no" and calling_trainer() is not None))


def _shared_mode() -> str | None:
    """All accelerators of a process share one state, and a second must not contradict the first."""
    from accelerate.state import AcceleratorState

    return AcceleratorState().mixed_precision if AcceleratorState._shared_state else None
