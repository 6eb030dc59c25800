"""A way to act just after the op that is running has returned to the user's code.

torch puts a dispatch mode back on its stack when the handler returns, so a mode cannot take itself off. A trace
function, as a debugger sets one, is called at the caller's next line, which comes after that.
"""

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from .capture import is_capturing
from .compiler import never_compile
from .composites import in_hooked_call
from .events import in_backward
from .frames import compiled_calls, frames

_core: Any = torch._C
_MOST_CALLS = 256  # of Python functions, before the caller's next line. A trace function slows each of them down
_PLUMBING = ("precision_hooks.", "contextlib")  # their lines may be in the middle of moving the mode


def in_op() -> bool:
    """Whether the dispatcher is working on an op that began under a mode. It holds on to that mode's keys."""
    try:
        with _core._RestorePythonTLSSnapshot():
            return True
    except RuntimeError:  # there is no snapshot outside an op
        return in_hooked_call()


def is_between_ops(own_frames: int = 0) -> bool:
    """Whether nothing under way will put back the dispatch keys that it began with, so that a mode may leave.

    Had the last mode gone in between, its key would return without it, and the next op would crash. `own_frames` is
    how many of `compiled_calls()` have not noted the keys yet, or have already put them back.
    """
    return not in_backward() and not in_op() and compiled_calls() <= own_frames


class _Breakpoint(threading.local):
    """Stops once, in any of the frames that were under way when it was set."""

    def __init__(self) -> None:
        self._function: Callable[[], object] | None = None
        self._frames: list[FrameType] = []
        self._calls = 0

    def set(self, function: Callable[[], object]) -> None:
        self.clear()
        never_compile(_Breakpoint._on_event, _Breakpoint.clear)
        is_free = sys.gettrace() is None
        if not is_free and sys.getprofile() is not None:
            return
        self._function, self._calls = function, 0
        self._frames = [each for each in frames() if not str(each.f_globals.get("__name__")).startswith(_PLUMBING)]
        if is_free:
            for frame in self._frames:
                frame.f_trace = frame.f_trace or self._on_event
            sys.settrace(self._on_event)
        else:  # a debugger or a coverage tool is at work. A profile function hears of calls, though not of lines
            sys.setprofile(self._on_event)

    def clear(self) -> None:
        if sys.gettrace() == self._on_event:
            sys.settrace(None)
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)
        for frame in self._frames:
            if frame.f_trace == self._on_event:
                frame.f_trace = None
        self._function, self._frames = None, []

    def _on_event(self, frame: FrameType, event: str, argument: object) -> None:
        function = self._function
        if event == "call":
            self._calls += 1
            if self._calls > _MOST_CALLS:
                self.clear()
        elif function and frame in self._frames and not is_capturing() and is_between_ops():
            self.clear()
            _call_beside(frame, function)


_breakpoint = _Breakpoint()


def when_between_ops(function: Callable[[], object]) -> None:
    """Call it on this thread as soon as the op that is running has returned.

    That is given up if it takes long, or if a debugger and a profiler are both at work, so ask again at the next op.
    """
    _breakpoint.set(function)


def _call_beside(frame: FrameType, function: Callable[[], object]) -> None:
    """Python writes `f_locals` back after a trace function. `local_values` leaves them alone in a traced frame."""
    before = frame.f_trace
    try:
        frame.f_trace = before or _breakpoint._on_event
        function()
    finally:
        frame.f_trace = before
