"""When the tracer is on: from the start of a batch or of a training forward pass, to the backward pass.

Global module hooks tell training from evaluation and generation. Dynamo would trace them, so they go for good
at the first compiled call.
"""

import os
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch._dynamo import eval_frame

from ..compat.patching import intercept, place_mode
from .sites import compiled_calls
from .tracer import SUITS_COMPILE, Op, Tracer

_PASSES_PER_STEP = 2
_OPS_PER_STEP = 16_384
_OPS_AHEAD = 1024
_open_windows: "weakref.WeakSet[Window]" = weakref.WeakSet()


class Window:
    def __init__(self, listener: Callable[[Op], None]) -> None:
        self.modules: Container[int] = ()
        self.saw_compiled_code = False
        self.ran_out = False
        self._listener = listener
        self._tracer = Tracer(self._on_op)
        self._thread = threading.get_ident()
        self._is_closed = False
        self._is_open = self._is_placed = self._suspended = False
        self._reset()
        self._hooks, self._signal = ExitStack(), ExitStack()
        try:
            if torch.__version__ >= "2.8":
                self._signal.callback(intercept(eval_frame, "_is_skip_guard_eval_unsafe_stance", self._compiled_call))
            else:
                self._hooks.callback(intercept(eval_frame, "_callback_from_stance", self._compiled_call_on_old_torch))
            self._hooks.callback(intercept(eval_frame.OptimizedModule, "__call__", self._compiled_module))
            self._hooks.callback(nn.modules.module.register_module_forward_pre_hook(self._before).remove)
            self._hooks.callback(nn.modules.module.register_module_forward_hook(self._after, always_call=True).remove)
        except BaseException:
            self.close()
            raise
        _open_windows.add(self)

    def next_step(self) -> None:
        self.shut()
        self._reset()

    def open(self) -> None:
        """A batch begins."""
        self._calls[0, True] += 1
        self._set(self._calls[0, True] <= _PASSES_PER_STEP)

    def open_ahead(self) -> None:
        """A step has ended. What comes before the next forward pass may be part of the next step, or anything else."""
        self._ops_ahead: int | None = None if self.saw_compiled_code else _OPS_AHEAD
        self._set(True)

    def reopen(self) -> None:
        self._set(True)

    def shut(self) -> None:
        self._set(False)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """For the backward pass, with its recomputed forward passes, and for our own work."""
        was_open, was_placed, was_suspended = self._is_open, self._is_placed, self._suspended
        self._is_open, self._suspended = False, True
        self._place(False)
        try:
            yield
        finally:
            self._suspended = was_suspended
            self._place(was_placed)
            self._set(was_open)

    def close(self) -> None:
        """Call it again at the end of the run: the tracer may not have been free to go."""
        self._hooks.close()
        self._signal.close()
        self._is_closed, self.modules = True, ()
        self._set(False)

    def _reset(self) -> None:
        self._calls: Counter[tuple[int, bool]] = Counter()
        self._ops_left = _OPS_PER_STEP
        self._ops_ahead = None
        self._outermost: int | None = None
        self._paused_by: int | None = None
        self._resumes = False

    def _set(self, is_open: bool) -> None:
        can_open = not (self._suspended or self._is_closed) and self._ops_left > 0
        self._is_open = is_open and can_open and (SUITS_COMPILE or not self.saw_compiled_code)
        self._follow()

    def _follow(self, *, own_compiled_calls: int = 0) -> None:
        """Place or remove the tracer, if that is safe now; until then, one that should be gone passes ops through.

        Inference mode and compiled calls end by putting back the dispatch keys that they began with. Had the last mode
        gone in between, its key would return without it, and the next op would crash.
        """
        if self._is_open == self._is_placed or torch.is_inference_mode_enabled():
            return
        if not self.saw_compiled_code or compiled_calls() <= own_compiled_calls:
            self._place(self._is_open)

    def _place(self, on: bool) -> None:
        if on != self._is_placed and threading.get_ident() == self._thread:
            self._is_placed = on
            place_mode(self._tracer, on=on)

    def _on_op(self, op: Op) -> None:
        is_ahead = self._ops_ahead is not None
        if not self._is_open or ((is_ahead or self.saw_compiled_code) and not _is_training()):
            return
        if self._ops_ahead is not None:
            self._ops_ahead -= 1
            self._is_open = self._ops_ahead > 0
        self._ops_left -= 1
        if self._ops_left > 0:
            self._listener(op)
        else:
            self.ran_out = True

    def _before(self, module: nn.Module, args: Any) -> None:
        key = id(module)
        if self._suspended or self._paused_by or key not in self.modules or threading.get_ident() != self._thread:
            return
        training = _is_training()
        if training and self._outermost:
            return self._set(True)
        self._calls[key, training] += 1
        allowed = self._calls[key, training] <= _PASSES_PER_STEP
        if training and allowed:
            self._outermost, self._ops_ahead = key, None
        else:
            self._paused_by, self._resumes = key, self._is_open and allowed
        self._set(training and allowed)

    def _after(self, module: nn.Module, args: Any, result: Any) -> None:
        if self._suspended or threading.get_ident() != self._thread:
            return
        if id(module) == self._paused_by:
            self._paused_by = None
            self._set(self._resumes)
        elif id(module) == self._outermost:
            self._outermost = None

    def _compiled_call(self, proceed: Callable[[], bool]) -> bool:
        """Dynamo asks this just before it notes the keys. If whole steps are compiled, no other chance comes."""
        if compiled_calls():
            self._drop_hooks()
            self._follow(own_compiled_calls=1)
        return proceed()

    def _compiled_call_on_old_torch(self, proceed: Callable[[Any], Any], callback: Any) -> Any:
        if callback:  # None is `torch.compiler.disable`
            self._drop_hooks()
            self._follow()
        return proceed(callback)

    def _compiled_module(self, proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._drop_hooks()  # before torch warns of them
        self._set(_is_training())
        return proceed(*args, **kwargs)

    def _drop_hooks(self) -> None:
        self._hooks.close()
        self.saw_compiled_code, self._ops_ahead = True, None
        self._is_open = self._is_open and SUITS_COMPILE


def _is_training() -> bool:
    """Grad mode is off inside an autograd Function too, as in reentrant checkpointing; so is forward-mode AD."""
    return torch.is_grad_enabled() or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _close_in_child() -> None:
    for window in list(_open_windows):
        window._thread = threading.get_ident()
        window.close()


if hasattr(os, "register_at_fork"):  # a data loader's worker would keep the mode for life
    os.register_at_fork(after_in_child=_close_in_child)
