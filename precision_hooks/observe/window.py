"""When ops are watched: from the start of a batch or of a training forward pass, to the backward pass.

Global module hooks tell training from evaluation and generation. Dynamo would trace them, so they go for good
at the first compiled call.
"""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..compat.composites import COMPOSITE_HOOKS
from ..compat.events import COMPILED_CALLS, MODULE_CALLS
from ..compat.frames import is_training
from ..trace.tracer import SUITS_COMPILE, Op, Tracer

_PASSES_PER_STEP = 2
_OPS_PER_STEP = 16_384
_OPS_AHEAD = 1024
_open_windows: "weakref.WeakSet[Window]" = weakref.WeakSet()


class Window:
    def __init__(self, on_op: Callable[[Op], None]) -> None:
        self.modules: Container[int] = ()
        self.saw_compiled_code = self.ran_out = False
        self.tracer = Tracer.current()
        self._on_op = on_op
        self._thread = threading.get_ident()
        self._is_open = self._is_suspended = False
        self.next_step()
        _open_windows.add(self)
        try:
            COMPOSITE_HOOKS.add(self)  # the tracer would install them anew at each opening
            COMPILED_CALLS.add(self)
            MODULE_CALLS.add(self)
        except BaseException:
            self.close()
            raise

    def next_step(self) -> None:
        self._calls: Counter[tuple[int, bool]] = Counter()
        self._ops_left = _OPS_PER_STEP
        self._ops_ahead: int | None = None
        self._outermost: int | None = None
        self._paused_by: int | None = None
        self._resumes = False
        self.set_open(False)

    def open_for_batch(self) -> None:
        self._calls[0, True] += 1
        self.set_open(self._calls[0, True] <= _PASSES_PER_STEP)

    def open_ahead(self) -> None:
        """A step has ended. What comes before the next forward pass may be part of the next step, or anything else."""
        self._ops_ahead = None if self.saw_compiled_code else _OPS_AHEAD
        self.set_open(True)

    def set_open(self, is_open: bool, own_frames: int = 0) -> None:
        can_open = self in _open_windows and not self._is_suspended and self._ops_left > 0
        self._is_open = is_open and can_open and (SUITS_COMPILE or not self.saw_compiled_code)
        self.tracer.show(self, self._is_open)
        self.tracer.settle(own_frames)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For the backward pass, with its recomputed forward passes."""
        was_open, was_suspended, self._is_suspended = self._is_open, self._is_suspended, True
        self.set_open(False)
        try:
            with self.tracer.aside(from_all=False):
                yield
        finally:
            self._is_suspended = was_suspended
            self.set_open(was_open)

    def close(self) -> None:
        _open_windows.discard(self)
        MODULE_CALLS.remove(self)
        COMPILED_CALLS.remove(self)
        COMPOSITE_HOOKS.remove(self)
        self.modules = ()
        self.set_open(False)

    def before_op(self, op: Op) -> None:
        pass

    def after_op(self, op: Op) -> None:
        if (self._ops_ahead is not None or self.saw_compiled_code) and not is_training():
            return
        if self._ops_ahead is not None:
            self._ops_ahead -= 1
            self._is_open = self._ops_ahead > 0
            self.tracer.show(self, self._is_open)
        self._ops_left -= 1
        if self._ops_left > 0:
            self._on_op(op)
        else:
            self.ran_out = True

    def before_module(self, module: nn.Module) -> None:
        key = id(module)
        if self._is_suspended or self._paused_by or key not in self.modules or threading.get_ident() != self._thread:
            return
        training = is_training()
        if training and self._outermost:
            return self.set_open(True)
        self._calls[key, training] += 1
        allowed = self._calls[key, training] <= _PASSES_PER_STEP
        if training and allowed:
            self._outermost, self._ops_ahead = key, None
        else:
            self._paused_by, self._resumes = key, self._is_open and allowed
        self.set_open(training and allowed)

    def after_module(self, module: nn.Module, args: Any, result: Any) -> None:
        if self._is_suspended or threading.get_ident() != self._thread:
            return
        if id(module) == self._paused_by:
            self._paused_by = None
            self.set_open(self._resumes)
        elif id(module) == self._outermost:
            self._outermost = None

    def before_compiled_call(self, own_frames: int) -> None:
        MODULE_CALLS.remove(self)
        self.saw_compiled_code, self._ops_ahead = True, None
        self.set_open(self._is_open, own_frames)

    def before_compiled_module(self) -> None:
        self._is_open = is_training()
        self.before_compiled_call(0)  # now, or torch would warn of the hooks


def _close_in_child() -> None:
    for window in list(_open_windows):
        window.close()


if hasattr(os, "register_at_fork"):  # a data loader's worker would keep the hooks for life
    os.register_at_fork(after_in_child=_close_in_child)
