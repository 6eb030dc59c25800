"""The one source of ops, for the guard and for `compare` alike."""

import os
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..compat.calls import COMPILED_CALLS, MODULE_CALLS, SUITS_COMPILE
from ..compat.capture import in_cuda_graph
from ..compat.events import BACKWARD, STEPS, BackwardCall
from ..compat.frames import compiled_calls, is_recomputing, records_gradients
from ..compat.patching import Lifetime
from ..compat.tensors import untracked, without_function_modes
from ..compat.walk import is_replica
from ..util.memory import is_out_of_memory
from .listeners import Listeners, Pass, PassKind
from .modules import NOWHERE, ModuleIndex
from .op import Op, Phase, tensors_in
from .op_table import OpInfo
from .tracer import Tracer

if TYPE_CHECKING:
    from typing_extensions import Self

COMPILED = "the ops and modules inside compiled code cannot be seen"
OLD_TORCH = "this torch cannot show the ops of a run that compiles; torch 2.13 can"
THREADS = "the ops of modules that run on other threads, as under nn.DataParallel, cannot be seen"
_open: "weakref.WeakSet[TraceSession]" = weakref.WeakSet()


class TraceSession:
    """A context manager. It traces this thread's ops during a pass, but never those of an optimizer."""

    def __init__(self, modules: ModuleIndex, listeners: Listeners[Any]) -> None:
        self.modules, self.listeners = modules, listeners
        self.current: Pass | None = None
        self.blind_spots: list[str] = []  # why some ops were not seen
        self.runs_eagerly = False  # compiled code does
        self._tracer, self._lifetime, self._thread = Tracer.current(), Lifetime(), threading.get_ident()
        self._lock = threading.RLock()  # each card has a thread for its backward pass
        self._outermost: tuple[int, bool] | None = None  # the guarded module that is being called, and if it trains
        self._is_paused = self._in_update = self._in_backward = self._in_compiled_call = False

    def __enter__(self) -> "Self":
        try:
            _open.add(self)
            self._tracer.attach(self, self._lifetime)
            self._lifetime.listen(COMPILED_CALLS, self)
            self._lifetime.listen(MODULE_CALLS, self)
            self._lifetime.listen(BACKWARD, self._before_backward)
            self._lifetime.listen(STEPS, self)
            if compiled_calls():
                self.before_compiled_call(0)
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self.current = None
        self._lifetime.close()
        _open.discard(self)

    @property
    def is_tracing(self) -> bool:
        if self.current is None or self._is_paused or self._in_update or OLD_TORCH in self.blind_spots:
            return False
        return not self._in_backward or any(listener.follows_backward for listener in self.listeners.all)

    def start_pass(self, kind: PassKind, *, saw_start: bool = True) -> Pass:
        self.end_pass()
        self.current = current = Pass(kind, self.modules, saw_start, is_compiled=self._in_compiled_call)
        self._is_paused = self._in_update = False
        self.tell("pass_started", current)
        self._tracer.update()
        return current

    def end_pass(self, results: Sequence[torch.Tensor] = ()) -> None:
        if self.current is not None:
            self.current = None
            self._tracer.update()
            self.tell("pass_ended", results)

    def note_blind_spot(self, reason: str) -> None:
        if reason not in self.blind_spots:
            self.blind_spots.append(reason)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def tell(self, event: str, *args: Any) -> None:
        """What listeners then compute is not traced."""
        if self.listeners.of(event):
            self._tracer.run_hidden(untracked, self.listeners.send, event, *args)

    def _pause(self, is_paused: bool) -> None:
        """The tracer follows at the next event, since this may be called inside an op."""
        self._is_paused = is_paused
        if is_paused and self.current:
            self.current.has_gaps = True

    def _model_called(self, module: nn.Module | None, trains: bool) -> None:
        """An outermost call of a guarded module begins. None stands for a compiled function."""

    def _model_returned(self, result: Any) -> None: ...

    # Ops

    def op_begins(self, info: OpInfo, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op | None:
        if not self.is_tracing or in_cuda_graph():  # an op of ours would join the capture
            return None
        try:
            phase = Phase.FORWARD if not self._in_backward else Phase.RECOMPUTE if is_recomputing() else Phase.BACKWARD
            site = self.modules.site() if phase is Phase.FORWARD else NOWHERE
            trains = self._outermost[1] if self._outermost else records_gradients()
            op = Op(info, func, args, kwargs, site, phase, trains, self._in_compiled_call)
            if info.written and not op.is_compiled:
                with self._lock, without_function_modes():
                    self.listeners.send("before_write", op)
            return op
        except Exception as error:
            self._fail(error)
            return None

    def op_ended(self, op: Op, result: Any) -> None:
        if (current := self.current) is None:
            return
        with self._lock, without_function_modes():
            try:
                op.result, op.outputs = result, tensors_in(result if isinstance(result, tuple) else (result,))
                if op.info.written:
                    op.outputs = list({id(tensor): tensor for tensor in (*op.outputs, *op.written)}.values())
                op.node = None if op.is_compiled else current.graph.add(op)
            except Exception as error:
                self._fail(error)
            else:
                self.listeners.send("after_op", op, op=op.info.name)

    def op_failed(self, error: Exception) -> bool:
        with self._lock:
            return is_out_of_memory(error) and sum(each.free_memory() for each in self.listeners.all) > 0

    def _fail(self, error: Exception) -> None:
        if not self.op_failed(error):
            self._pause(True)
            self.listeners.tracing_failed(error)

    # Events of torch's

    def before_module(self, module: nn.Module, args: Any) -> None:
        if self._is_forward() and self._outermost is None and self._is_guarded(module):
            self._outermost = id(module), records_gradients()
            self._model_called(module, self._outermost[1])
        if threading.get_ident() == self._thread and not self._in_backward:
            self._tracer.update()

    def after_module(self, module: nn.Module, result: Any) -> None:
        if not self._is_forward():
            if not self._in_backward and self.current and (is_replica(module) or self._is_guarded(module)):
                self.note_blind_spot(THREADS)
                self.listeners.send("after_threaded_module", module, result)
            return
        if self.is_tracing and not in_cuda_graph():
            self.listeners.send("after_module", module, result)
        if self._outermost and self._outermost[0] == id(module):
            self._outermost = None
            self._model_returned(result)
            self._tracer.update()

    def before_compiled_call(self, own_frames: int) -> None:
        if self.runs_eagerly:
            self.note_blind_spot("compiled code ran eagerly; its fused kernels round less often than this")
        elif threading.get_ident() == self._thread:
            self._in_compiled_call = True
            self.note_blind_spot(COMPILED if SUITS_COMPILE else OLD_TORCH)
            if self._outermost is None and not self._in_backward:
                self._model_called(None, records_gradients())
            if self.current:
                self.current.is_compiled = True
            self._tracer.update(own_frames)

    def after_compiled_call(self) -> None:
        if threading.get_ident() == self._thread:
            self._in_compiled_call = compiled_calls() > 1 and not self.runs_eagerly

    def before_update(self, optimizer: Any) -> None:
        self._set_in_update(True)

    def after_update(self, optimizer: Any) -> None:
        self._set_in_update(False)

    def _set_in_update(self, in_update: bool) -> None:
        if self._is_forward():
            self._in_update = in_update
            self._tracer.update()

    def _before_backward(self, call: BackwardCall, during: Lifetime) -> None:
        if self._in_backward if call.is_nested else threading.get_ident() == self._thread:
            if self.current:
                self.tell("before_backward", call, during)
            if not call.is_nested:
                during.on_close(self._tracer.update)
                during.on_close(setattr, self, "_in_backward", False)
                self._in_backward = True
                self._tracer.override(during)

    def _is_forward(self) -> bool:
        return threading.get_ident() == self._thread and not self._in_backward

    def _is_guarded(self, module: nn.Module) -> bool:
        return self.modules.is_guarded(self.modules.names.get(id(module)))


def _close_in_child() -> None:
    for session in list(_open):
        session.close()


if hasattr(os, "register_at_fork"):  # a data loader's worker would keep the mode and the hooks for life
    os.register_at_fork(after_in_child=_close_in_child)
