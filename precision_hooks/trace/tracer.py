"""One dispatch mode for each thread, which shows each op to the open sessions and changes no result."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch

from ..compat.calls import COMPILED_CALLS
from ..compat.capture import RECORDINGS, is_capturing
from ..compat.compiler import higher_order_name
from ..compat.composites import COMPOSITE_HOOKS
from ..compat.dispatch import DispatchMode, dispatch_modes, is_copy_by_view_op, place_mode, redispatch, self_test
from ..compat.distributed import is_distributed_tensor
from ..compat.frames import compiled_calls
from ..compat.patching import Lifetime
from ..compat.tensors import untracked
from .fence import Fence
from .op import Op
from .op_table import OpInfo, info_of

_Result = TypeVar("_Result")
_local = threading.local()


class Session(Protocol):
    """It is shown no views, nor the ops that it runs itself. It must not raise."""

    @property
    def is_tracing(self) -> bool: ...

    def op_begins(self, info: OpInfo, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op | None: ...

    def op_ended(self, op: Op, result: Any) -> None: ...

    def op_failed(self, error: Exception) -> bool:
        """Returns whether it has removed the error's cause."""


class Tracer(DispatchMode):
    """It is on the stack of modes only while a session is tracing."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.sessions: tuple[Any, ...] = ()
        self.fence: Fence | None = None
        self.is_placed = self._is_hidden = False
        self._thread = threading.get_ident()
        self._hooks: Lifetime | None = None

    @classmethod
    def current(cls) -> "Tracer":
        return vars(_local).get("tracer") or vars(_local).setdefault("tracer", cls())  # type: ignore[no-any-return]

    def attach(self, session: Session, lifetime: Lifetime) -> None:
        """Raises if this torch lacks a name that tracing needs, which must not come out inside the user's op."""
        lifetime.on_close(self._detach, session)
        self.sessions += (session,)
        if self._hooks is None:
            self._hooks = hooks = Lifetime()
            hooks.listen(COMPOSITE_HOOKS, self)
            hooks.listen(COMPILED_CALLS, self)
            hooks.listen(RECORDINGS, self.run_hidden)
            for method in ("__enter__", "__exit__"):  # it too puts back the keys that it began with
                hooks.intercept(torch.inference_mode, method, self.run_hidden)
            hooks.intercept(torch.Tensor, "__new__", self._construct)
        self_test()

    def update(self, own_frames: int = 0) -> None:
        """Join or leave the stack, if that is safe now; until then, ops pass through. Never call it inside an op.

        A compiled call ends by putting back the dispatch keys that it began with. Had the last mode gone in between,
        its key would return without it, and the next op would crash.
        """
        if self._is_wanted() != self.is_placed and compiled_calls() <= own_frames:
            self._place(not self.is_placed)
        if self._hooks and not (self.sessions or self.is_placed or self._is_hidden):
            self._hooks.close()
            self._hooks = None

    def override(self, during: Lifetime, *, hidden: bool = False) -> None:
        """For a while, have the mode on just if a session wants that, and never if `hidden`. This is safe anywhere."""
        if self.is_placed and self not in dispatch_modes():  # somebody has suspended it, as dynamo does to compile
            return
        if threading.get_ident() == self._thread:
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
        self.update(own_frames)

    def after_compiled_call(self) -> None:
        self.update(1)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if types and any(map(is_distributed_tensor, types)) and not higher_order_name(func):
            return NotImplemented  # it comes back as local ops and collectives
        kwargs, info = kwargs or {}, info_of(func)
        if info is None or (info.is_view and not torch.is_inference_mode_enabled()) or is_capturing():
            return redispatch(func, args, kwargs)
        if self.fence is not None:
            self.fence.before_op(info, args, kwargs)
        ops = [(session, session.op_begins(info, func, args, kwargs)) for session in self.sessions]
        try:
            result = redispatch(func, args, kwargs)
        except RuntimeError as error:
            if not any(session.op_failed(error) for session in self.sessions):
                raise
            result = redispatch(func, args, kwargs)
        if self.fence is not None:
            self.fence.after_op(args, result)
        if not info.is_view or is_copy_by_view_op(args, result):
            for session, op in ops:
                if op is not None:
                    session.op_ended(op, result)
        return result

    def _is_wanted(self) -> bool:
        return not self._is_hidden and (self.fence is not None or any(each.is_tracing for each in self.sessions))

    def _place(self, on: bool) -> None:
        if on != self.is_placed and threading.get_ident() == self._thread:
            self.is_placed = self.is_placed or on  # so that an interrupted move is undone
            place_mode(self, on=on)
            self.is_placed = on

    def _construct(self, proceed: Callable[..., Any], cls: type, /, *args: Any, **kwargs: Any) -> Any:
        """Under any mode, torch refuses to give a new tensor another class."""
        if cls is torch.Tensor or torch.compiler.is_compiling():
            return proceed(cls, *args, **kwargs)
        return self.run_hidden(lambda: proceed(cls, *args, **kwargs))

    def _restore(self, was_placed: bool, was_hidden: bool) -> None:
        self._is_hidden = was_hidden
        self._place(was_placed)
        self.update()

    def _detach(self, session: Session) -> None:
        self.sessions = tuple(other for other in self.sessions if other is not session)
        self._is_hidden = self._is_hidden and bool(self.sessions)
        self.update()
