"""One dispatch mode for each thread, which shows each op to its listeners and changes no result."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol

import torch

from ..compat.capture import RECORDINGS, is_capturing
from ..compat.composites import COMPOSITE_HOOKS
from ..compat.dispatch import DispatchMode, copy_by_view_op, op_name, place_mode, redispatch, self_test
from ..compat.frames import compiled_calls
from ..compat.patching import intercept

SUITS_COMPILE = torch.__version__ >= "2.13"  # on 2.9, a mode that comes and goes makes dynamo compile again
_local = threading.local()


class Op(NamedTuple):
    """One call. `name` is ATen's; other libraries' ops keep their namespace. `result` is None before the call."""

    name: str
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class OpListener(Protocol):
    """It is not shown views, nor the ops that listeners run. It must not raise."""

    def before_op(self, op: Op) -> None: ...

    def after_op(self, op: Op) -> None: ...


class Tracer(DispatchMode):
    """It is on the stack of modes only while somebody listens."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rescuers: list[Callable[[Exception], bool]] = []  # one that returns True has removed the error's cause
        self._listeners: tuple[OpListener, ...] = ()
        self._thread = threading.get_ident()
        self._is_placed = self._is_hidden = False
        self._hooks: ExitStack | None = None  # they stay while the mode is only aside
        self._asides = 0

    @classmethod
    def current(cls) -> "Tracer":
        """Raises if this torch lacks a name that tracing needs, which must not come out inside the user's op."""
        self_test()
        return vars(_local).get("tracer") or vars(_local).setdefault("tracer", cls())  # type: ignore[no-any-return]

    @property
    def is_in_use(self) -> bool:
        return self._is_placed or bool(self._listeners)

    def show(self, listener: OpListener, on: bool) -> None:
        """Add or remove a listener. `settle` must follow, but not from inside an op."""
        if on != (listener in self._listeners):
            self._listeners = tuple(other for other in self._listeners if other is not listener) + (listener,) * on

    def dismiss_all(self) -> None:
        self._listeners = ()
        self.settle()

    def settle(self, own_frames: int = 0) -> None:
        """Join or leave the stack, if that is safe now; until then, ops pass through.

        Inference mode and compiled calls end by putting back the dispatch keys that they began with. Had the last mode
        gone in between, its key would return without it, and the next op would crash.
        """
        wanted = bool(self._listeners) and not self._is_hidden
        if wanted != self._is_placed and not torch.is_inference_mode_enabled() and compiled_calls() <= own_frames:
            self._place(wanted)
        if self._is_placed:
            self._hooks = self._hooks or self._hook()
        elif self._hooks and not self._asides:
            self._hooks.close()
            self._hooks = None

    @contextmanager
    def aside(self, *, from_all: bool) -> Iterator[None]:
        """Leave the stack for a block, which is safe anywhere: in any case, or else only if nobody listens."""
        was_placed, was_hidden = self._is_placed, self._is_hidden
        self._is_hidden, self._asides = was_hidden or from_all, self._asides + 1
        self._place(was_placed and bool(self._listeners) and not from_all)
        try:
            yield
        finally:
            self._is_hidden, self._asides = was_hidden, self._asides - 1
            self._place(was_placed)
            self.settle()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, op_name(func)
        if is_capturing():
            return redispatch(func, args, kwargs)
        if name is None:
            result = redispatch(func, args, kwargs)
            for listener in self._listeners if (name := copy_by_view_op(func, args, result)) else ():
                listener.after_op(Op(name, func, args, kwargs, result))
            return result
        listeners, op = self._listeners, Op(name, func, args, kwargs, None)
        for listener in listeners:
            listener.before_op(op)
        try:
            result = redispatch(func, args, kwargs)
        except RuntimeError as error:
            if not any(rescue(error) for rescue in self.rescuers):
                raise
            result = redispatch(func, args, kwargs)
        op = Op(name, func, args, kwargs, result)
        for listener in listeners:
            listener.after_op(op)
        return op.result

    def _place(self, on: bool) -> None:
        if on != self._is_placed and threading.get_ident() == self._thread:
            self._is_placed = on
            place_mode(self, on=on)

    def _hook(self) -> ExitStack:
        with ExitStack() as hooks:
            hooks.callback(intercept(torch.inference_mode, "__exit__", self._leave_inference_mode))
            hooks.callback(COMPOSITE_HOOKS.add(self))
            hooks.callback(RECORDINGS.add(lambda: self.aside(from_all=True)))
            return hooks.pop_all()

    def _leave_inference_mode(self, proceed: Callable[..., None], *args: Any) -> None:
        proceed(*args)
        self.settle()


def _dismiss_in_child() -> None:
    if tracer := vars(_local).get("tracer"):
        tracer.dismiss_all()


if hasattr(os, "register_at_fork"):  # a data loader's worker would keep the mode for life
    os.register_at_fork(after_in_child=_dismiss_in_child)
