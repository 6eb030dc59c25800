"""Finalizers that wait for a safe moment.

The garbage collector strikes between any two lines, on any thread. A guard that closed there could find a patch half
made, walk through a re-entrant lock, or take a window away from the code that is using it.
"""

import inspect
import threading
import traceback
import weakref
from collections.abc import Callable
from types import FrameType

# These stay on the stack for as long as a whole script or fit runs, and have nothing half done.
_OUTER_LAYERS = ("precision_hooks.cli.", "precision_hooks.adapters.", "precision_hooks.__main__")
_PASS_THROUGHS = {("precision_hooks.compat.patching", "wrapper"), ("precision_hooks.compat.patching", "bind")}


class Finalizer:
    """Like `weakref.finalize`, but it acts only on the thread that made it, and outside the package's own work.

    If `owner` is freed anywhere else, it tries again at each garbage collection. A call, or Python's exit, is obeyed.
    """

    def __init__(self, owner: object, action: Callable[[], object]) -> None:
        self._action, self._thread = action, threading.current_thread()
        self._wait_for(owner)

    def __call__(self) -> None:
        if self._pending.detach():
            self._action()

    def detach(self) -> None:
        self._pending.detach()

    def _wait_for(self, owner: object) -> None:
        self._pending = weakref.finalize(owner, self._on_freed, weakref.ref(owner))

    def _on_freed(self, owner: "weakref.ref[object]") -> None:
        is_exit = owner() is not None
        is_its_turn = self._thread.ident == threading.get_ident() or self._thread not in threading.enumerate()
        if is_exit or (is_its_turn and not _interrupts_our_work()):
            self._action()
        else:
            self._wait_for(_Garbage())


class _Garbage:
    def __init__(self) -> None:
        self.cycle = self


def _interrupts_our_work() -> bool:
    return any(_is_our_work(frame) for frame, _ in traceback.walk_stack(inspect.currentframe()))


def _is_our_work(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    if module == __name__ or module.startswith(_OUTER_LAYERS) or (module, frame.f_code.co_name) in _PASS_THROUGHS:
        return False
    return module.startswith("precision_hooks.")
