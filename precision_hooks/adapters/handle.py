"""A guard for loops that the user writes, where no framework says that the run is over."""

import sys
import threading
from collections.abc import Callable
from types import TracebackType

from ..compat.finalizers import Finalizer
from ..errors import PrecisionError
from ..guard.console import say
from ..guard.guard import Guard
from ..report import Report
from . import launched


def autocast_advice(owner: str) -> str:
    return (
        "only the forward of the model that the framework returns runs under autocast: call that, "
        f"or put other calls inside `with {owner}.autocast():`"
    )


class GuardHandle:
    """Close it, or use it as a `with` block. Otherwise it closes when the framework's object or the process ends."""

    def __init__(self, guard: Guard, owner: object, on_close: Callable[[], object] = lambda: None) -> None:
        self._guard = guard
        self._unraised: PrecisionError | None = None
        self._finalizer = Finalizer(owner, self._close_unasked)
        self._on_close = on_close
        if launched.is_launched():
            launched.handles.append(self)

    def start_over(self, guard: Guard, owner: object) -> None:
        """Stand for a new run, as each `train()` of a `transformers.Trainer` is."""
        self._finalizer.detach()
        self._guard, self._finalizer = guard, Finalizer(owner, self._close_unasked)

    @property
    def report(self) -> Report:
        return self._guard.report

    def close(self) -> None:
        """End the run. One that was shorter than `watch_steps` is judged, and may raise, here."""
        self._let_go()
        self._guard.close()
        if self._unraised is not None:
            error, self._unraised = self._unraised, None
            raise error

    def abandon(self, *, run_died: bool = False) -> None:
        """Put everything back, and judge nothing more."""
        self._let_go()
        self._guard.abort(run_died=run_died)

    def __enter__(self) -> "GuardHandle":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is None:
            self.close()
        else:
            self.abandon(run_died=True)

    def _let_go(self) -> None:
        self._finalizer.detach()
        self._on_close()

    def _close_unasked(self) -> None:
        """Nothing can be raised from a finalizer, so an error is printed, and kept for a later `close`."""
        self._let_go()
        if hasattr(sys, "last_value") and not threading.main_thread().is_alive():  # the script has crashed
            return self._guard.abort(run_died=True)
        if launched.is_launched() and not self.report.models:  # scripts make accelerators just to ask for the rank
            return self._guard.abort()
        try:
            self._guard.close()
        except PrecisionError as error:
            self._unraised = error.with_traceback(None)
            if not error.printed:
                say(str(error))
                error.printed = True
