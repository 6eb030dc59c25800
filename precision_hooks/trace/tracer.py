"""One dispatch mode for each thread, which shows each op to the open sessions and changes no result."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch

from ..compat.between_ops import is_between_ops, when_between_ops
from ..compat.calls import COMPILED_CALLS
from ..compat.capture import RECORDINGS, is_capturing
from ..compat.compiler import higher_order_name, skip_with_callees
from ..compat.composites import AUTOCAST_HOOKS, COMPOSITE_HOOKS, arrived_whole, is_autocast_on
from ..compat.dispatch import (
    DispatchMode,
    dispatch_modes,
    is_copy_by_view_op,
    may_copy,
    place_mode,
    redispatch,
    self_test,
    wraps_plain_tensors,
)
from ..compat.distributed import is_distributed_tensor
from ..compat.events import in_backward
from ..compat.frames import compiled_calls, in_subclass_dispatch
from ..compat.patching import LOCK, Lifetime, Shared
from ..compat.tensors import untracked
from .fence import Fence
from .op import Op
from .op_table import OpInfo, info_of

_Result = TypeVar("_Result")


class Session(Protocol):
    """What hears a tracer's ops: no views, and none that it runs itself. Its methods must not raise."""

    @property
    def is_tracing(self) -> bool: ...

    def op_begins(self, info: OpInfo, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op | None: ...

    def op_ended(self, op: Op, result: Any) -> None: ...

    def tensor_aliased(self, tensor: torch.Tensor) -> None: ...

    def op_failed(self, error: Exception) -> bool:
        """Returns whether it has removed the error's cause."""


class _ThreadsTracer:
    """Only its thread refers to it, so it is freed there as the thread ends."""

    def __init__(self) -> None:
        self.tracer = Tracer()
        weakref.finalize(self, self.tracer.thread_ended).atexit = False


_local = threading.local()


class Tracer(DispatchMode):
    """A thread's dispatch mode, which is on that thread's stack only while a session is tracing."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sessions: tuple[Any, ...] = ()
        self.fence: Fence | None = None
        self.is_placed = self._is_hidden = self._may_be_in_subclass = False
        self._thread: int | None = threading.get_ident()
        self._hooks: Lifetime | None = None
        self._has_met_autocast = False  # since those were put on
        self._after_op: list[Callable[[], object]] = []

    @classmethod
    def current(cls) -> "Tracer":
        if not hasattr(_local, "owner"):
            _local.owner = _ThreadsTracer()
        return _local.owner.tracer  # type: ignore[no-any-return]

    @classmethod
    def on_stack(cls) -> "Tracer | None":
        """The one that sees this thread's ops now. Autograd's threads inherit their caller's."""
        return next((mode for mode in dispatch_modes() if isinstance(mode, Tracer)), None)

    @property
    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def attach(self, session: Session, lifetime: Lifetime) -> None:
        """Raises if this torch lacks a name that tracing needs, which must not come out inside the user's op."""
        with LOCK:
            lifetime.on_close(self._detach, session)
            self.sessions += (session,)
            if self._hooks is None:
                self._hooks = hooks = Lifetime()
                hooks.listen(COMPOSITE_HOOKS, self)
                hooks.listen(COMPILED_CALLS, self)
                hooks.listen(RECORDINGS, self.run_hidden)
                hooks.listen(_WITHOUT_THE_MODE, self)
        self_test()

    def update(self, own_frames: int = 0) -> None:
        """Join or leave the stack, as the sessions want. This is safe anywhere, and on any thread.

        Where the mode cannot leave at once, it lets ops pass through, and leaves after the next one.
        """
        if self.is_own_thread:
            is_wanted = self._is_wanted()
            if is_wanted and not self._has_met_autocast and is_autocast_on(for_caller=False):
                self._meet_autocast()
            if is_wanted and not self.is_placed and compiled_calls() <= own_frames:
                self._place(True)
            elif self.is_placed and not is_wanted and is_between_ops(own_frames):
                self._place(False)
            if self._after_op:
                self._act_after_op(own_frames)
        if self._hooks is not None and not self.sessions:
            self._release_hooks()

    def after_this_op(self, function: Callable[[], object]) -> None:
        """Call it on the tracer's thread once the running op has returned, out of the mode's sight."""
        self._after_op.append(function)

    def override(self, during: Lifetime, *, hidden: bool = False) -> None:
        """For a while, have the mode on just if a session wants that, and never if `hidden`. This is safe anywhere."""
        if self.is_placed and self not in dispatch_modes():  # somebody has suspended it, as dynamo does to compile
            return
        if self.is_own_thread:
            during.on_close(self._restore, self.is_placed, self._is_hidden)
            self._is_hidden = hidden
            self._place(self._is_wanted())
        elif hidden and self in dispatch_modes():  # autograd's threads inherit the stack
            during.on_close(functools.partial(place_mode, self, on=True))
            place_mode(self, on=False)

    def run_hidden(self, function: Callable[..., _Result], *args: Any) -> _Result:
        with Lifetime() as during:
            self.override(during, hidden=True)
            return function(*args)

    def run_as_op(self, info: OpInfo, function: Callable[..., Any], *args: Any) -> Any:
        """Show a whole function to the sessions as one op."""

        def run() -> Any:
            ops = [(session, session.op_begins(info, function, args, {})) for session in self.sessions]
            result = function(*args)
            for session, op in ops:
                if op is not None:
                    with torch.autocast(args[0].device.type, enabled=False):
                        untracked(session.op_ended, op, result)
            return result

        return self.run_hidden(run)

    def before_compiled_call(self, own_frames: int) -> None:
        if self.is_own_thread:
            self.update(own_frames)

    def after_compiled_call(self) -> None:
        if self.is_own_thread:
            self.update(1)

    def thread_ended(self) -> None:
        """A mode that stayed would be freed after Python has left the thread, which can abort the process."""
        if self.is_placed:
            self._place(False)
        self._thread = None  # a new thread may get the same number
        self.is_placed = self._is_hidden = False
        self._after_op.clear()
        self.update()

    @skip_with_callees
    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if types and not higher_order_name(func):
            if self.fence is not None:
                self.fence.before_subclass_op(func, types)
            if any(map(is_distributed_tensor, types)):
                return NotImplemented  # it comes back as local ops and collectives
            if any(map(wraps_plain_tensors, types)) and not (is_capturing() or arrived_whole(func)):
                self._may_be_in_subclass = True
                return NotImplemented  # it comes back as ops on the tensors inside, such as fp8 values and their scale
        result = self._run_op(func, args, kwargs or {})
        if (self._after_op or not self._is_wanted()) and self.is_own_thread:
            self.is_placed = True  # whoever suspended the mode may have put it back since it left
            self._act_after_op()
        return result

    def _run_op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        info = info_of(func)
        if not self._has_met_autocast and not higher_order_name(func) and is_autocast_on(for_caller=True):
            self._meet_autocast()
        if self._may_be_in_subclass:
            self._may_be_in_subclass = in_subclass_dispatch()
        run = _call if self._may_be_in_subclass else redispatch  # a subclass runs its ops outside autocast
        if self.fence is not None:
            self.fence.before_op(func, info, args, kwargs)
        if info is not None and info.is_view and not may_copy(func):
            if info.name == "_unsafe_view":  # its result does not know what it is a view of
                for session in self.sessions:
                    session.tensor_aliased(args[0])
            return func(*args, **kwargs)  # it calls no further op, so the caller's state does not matter
        if info is None or is_capturing():
            return run(func, args, kwargs)
        ops = [(session, session.op_begins(info, func, args, kwargs)) for session in self.sessions]
        try:
            result = run(func, args, kwargs)
        except RuntimeError as error:
            if not any(session.op_failed(error) for session in self.sessions):
                raise
            result = run(func, args, kwargs)
        if self.fence is not None:
            self.fence.after_op(args, kwargs, result)
        if not info.is_view or is_copy_by_view_op(args, result):
            for session, op in ops:
                if op is not None:
                    session.op_ended(op, result)
        return result

    def _meet_autocast(self) -> None:
        with LOCK:
            if self._hooks is not None and not self._has_met_autocast:
                self._has_met_autocast = True
                self._hooks.listen(AUTOCAST_HOOKS, self)

    def _act_after_op(self, own_frames: int = 0) -> None:
        """A backward pass and a compiled call each end with an `update`, which asks again."""
        if not in_backward() and compiled_calls() <= own_frames:
            when_between_ops(self._between_ops)

    def _between_ops(self) -> None:
        functions, self._after_op = self._after_op, []
        for function in functions:
            self.run_hidden(function)
        self.update()

    def _is_wanted(self) -> bool:
        if self._is_hidden:
            return False
        for session in self.sessions:
            if session.is_tracing:
                return True
        return self.fence is not None

    def _place(self, on: bool) -> None:
        if on != self.is_placed and self.is_own_thread:
            self.is_placed = self.is_placed or on  # so that an interrupted move is undone
            place_mode(self, on=on)
            self.is_placed = on

    def _restore(self, was_placed: bool, was_hidden: bool) -> None:
        self._is_hidden = was_hidden
        self._place(was_placed)
        self.update()

    def _detach(self, session: Session) -> None:
        with LOCK:
            self.sessions = tuple(other for other in self.sessions if other is not session)
        if self.is_own_thread and not self.sessions:
            self._is_hidden = False
        self.update()

    def _release_hooks(self) -> None:
        """The mode needs them for as long as it is on the stack."""
        with LOCK:
            if self._hooks is not None and not (self.sessions or self.is_placed or self._is_hidden):
                self._hooks.close()
                self._hooks, self._has_met_autocast = None, False


def _call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _hook_what_no_mode_may_see(lifetime: Lifetime) -> None:
    def run_hidden(proceed: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        tracer = None if torch.compiler.is_compiling() else Tracer.on_stack()
        if tracer is None:
            return proceed(*args, **kwargs)
        return tracer.run_hidden(functools.partial(proceed, *args, **kwargs))

    def construct(proceed: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
        """Under any mode, torch refuses to give a new tensor another class."""
        if cls is torch.Tensor:
            return proceed(cls, *args, **kwargs)
        return run_hidden(proceed, cls, *args, **kwargs)

    for method in ("__enter__", "__exit__"):  # it puts back the dispatch keys that it began with
        lifetime.intercept(torch.inference_mode, method, run_hidden)
    lifetime.intercept(torch.Tensor, "__new__", construct)


_WITHOUT_THE_MODE: Shared[Tracer] = Shared(_hook_what_no_mode_may_see)
