"""`guard_accelerator`."""

from typing import Any

from ...compat.walk import derives_from
from ...errors import PrecisionValueError
from .. import launched
from ..handle import GuardHandle
from .trainer_calls import StandingGuard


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
