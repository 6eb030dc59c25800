"""The one source of ops, for the guard and for `compare` alike."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..compat.aten_graphs import IS_BACKWARD
from ..compat.calls import COMPILED_CALLS, MODULE_CALLS, SUITS_COMPILE
from ..compat.capture import in_cuda_graph
from ..compat.compiler import never_compile, wrap_earlier_graphs
from ..compat.dispatch import dispatch_modes
from ..compat.distributed import once_arrived
from ..compat.events import BACKWARD, READ_BACKS, STEPS, BackwardCall
from ..compat.frames import compiled_calls, is_recomputing, module_calls_under_way, outermost_module, records_gradients
from ..compat.graph import compiles_autograd
from ..compat.patching import Lifetime
from ..compat.tensors import is_parameter, plain, same_rows, untracked, without_function_modes
from ..compat.walk import is_replica
from ..facts import Site
from ..util.memory import is_out_of_memory
from .graph import drawn_from
from .interpreter import running
from .listeners import CompiledCall, Listeners, Pass, PassKind
from .modules import NOWHERE, ModuleIndex
from .op import Op, Phase, Replay, tensors_in
from .op_table import COMPILED_OUTPUT, READS, OpInfo
from .replay import COMPILED_BEFORE_THE_GUARD, NEW_GRAPHS, wrap_graph
from .replay_backward import CompiledBackward
from .tracer import Tracer

if TYPE_CHECKING:
    from typing_extensions import Self

OLD_TORCH = "this torch cannot show the ops of a run that compiles; torch 2.13 can"
THREADS = "the ops of modules that run on other threads, as under nn.DataParallel, cannot be seen"
_FEW_VALUES = 64  # of 16 bits: so many can come out equal by chance
_open: "weakref.WeakSet[TraceSession]" = weakref.WeakSet()


class TraceSession:
    """A context manager that traces the ops of a pass, but never those of an optimizer.

    It belongs to the thread that made it, and hears no other. Any thread may end its pass or close it.
    """

    def __init__(self, modules: ModuleIndex, listeners: Listeners[Any]) -> None:
        self.modules, self.listeners = modules, listeners
        self.current: Pass | None = None
        self.blind_spots: list[str] = []  # why some ops were not seen
        self._tracer, self._lifetime = Tracer.current(), Lifetime()
        self._lock = threading.RLock()  # each card has a thread for its backward pass
        self._outermost: tuple[int, bool] | None = None  # the guarded module that is being called, and if it trains
        self._is_closed = self._is_paused = self._in_update = self._in_backward = self._hears_read_backs = False
        self._graph_began = 0  # at this node
        self._called_here: set[int] = set()  # the ids of the outermost modules that this thread has called
        self._called_elsewhere: set[int] = set()  # and of those that only other threads have

    def __enter__(self) -> "Self":
        try:
            with self._lock:  # so that no other thread closes it while it is half open
                if not self._is_closed:
                    self._attach()
        except BaseException:
            self.close()
            raise
        return self

    def _attach(self) -> None:
        _open.add(self)
        self._tracer.attach(self, self._lifetime)
        self._lifetime.listen(COMPILED_CALLS, self)
        self._lifetime.listen(MODULE_CALLS, self)
        self._lifetime.listen(BACKWARD, self._before_backward)
        self._lifetime.listen(STEPS, self)
        self._lifetime.listen(NEW_GRAPHS, self)
        if SUITS_COMPILE:
            wrap_earlier_graphs(self._lifetime, functools.partial(wrap_graph, COMPILED_BEFORE_THE_GUARD))
            never_compile(*(vars(cls())["_remove"] for cls in (weakref.WeakKeyDictionary, weakref.WeakSet)))
        if compiled_calls():
            self.before_compiled_call(0)

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """The mode leaves its thread at once or, from another thread or inside an op, after that thread's next op."""
        with self._lock:
            self.current, self._is_closed = None, True
        self._lifetime.close()
        _open.discard(self)

    @property
    def is_tracing(self) -> bool:
        if self.current is None or self._is_paused or self._in_update or OLD_TORCH in self.blind_spots:
            return False
        return not self._in_backward or (self.follows_backward and not compiles_autograd())

    @property
    def wants_replay(self) -> bool:
        """Whether a compiled graph that is called now should run a second time, for its ops."""
        return self.is_tracing

    @property
    def follows_backward(self) -> bool:
        return any(listener.follows_backward for listener in self.listeners.all)

    @property
    def is_forward(self) -> bool:
        return self._tracer.is_own_thread and not self._in_backward

    def start_pass(self, kind: PassKind, *, saw_start: bool = True) -> Pass:
        self.end_pass()
        self.current = current = Pass(kind, self.modules, saw_start)
        self._is_paused = self._in_update = False
        self.tell("pass_started", current)
        self._tracer.update()
        return current

    def end_pass(self, results: Sequence[torch.Tensor] = ()) -> None:
        with self._lock:
            ended, self.current = self.current, None
        if ended is not None:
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

    def run_hidden(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._tracer.run_hidden(function, *args)

    def after_this_op(self, function: Callable[[], object]) -> None:
        """From inside an op: call it once that has returned, or the backward pass or compiled call that it is in.

        Its ops are not traced. It is not called while the thread has both a debugger and a profiler.
        """
        self._tracer.after_this_op(function)

    def _pause(self, is_paused: bool) -> None:
        """The mode leaves the stack after this op or the next, and comes back at the next call of a module."""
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
            run, phase = running.graph, self._phase()
            site = self._backward_site() if phase is Phase.BACKWARD and run is None else self.modules.site()
            trains = self._outermost[1] if self._outermost else records_gradients()
            op = Op(info, func, args, kwargs, site, phase, trains, run is not None)
            op.has_baked_autocast = run is not None and run.has_baked_autocast
            if info.written:
                with self._lock, without_function_modes():
                    self.listeners.send("before_write", op)
            return op
        except Exception as error:
            self._fail(error)
            return None

    def op_ended(self, op: Op, result: Any) -> None:
        with self._lock, without_function_modes():
            current = self.current
            if current is None:
                return
            try:
                op.result = result
                op.outputs = tensors_in(result if isinstance(result, tuple) else (result,))
                if op.info.written:
                    op.outputs = list({id(tensor): tensor for tensor in (*op.outputs, *op.written)}.values())
                op.node = current.graph.add(op)
            except Exception as error:
                self._fail(error)
            else:
                if current.graph.has_low_precision and not self._hears_read_backs:
                    self._listen_to_read_backs()
                self.listeners.send("after_op", op, op=op.info.name)
                if op.info.name in READS and op.phase is Phase.FORWARD:
                    self.listeners.send("read_back", op.args[0])

    def tensor_aliased(self, tensor: torch.Tensor) -> None:
        current = self.current
        if current is not None and is_parameter(tensor) and plain(tensor) is tensor:
            current.graph.is_weight(tensor)  # which notes its storage, if it is one

    def op_failed(self, error: Exception) -> bool:
        with self._lock:
            return is_out_of_memory(error) and sum(each.free_memory() for each in self.listeners.all) > 0

    def _phase(self) -> Phase:
        if not self._in_backward:
            return Phase.FORWARD
        run = running.graph
        if run is not None and run.node is not None and not run.follows_gradients:
            return Phase.BACKWARD if IS_BACKWARD in run.node.meta else Phase.RECOMPUTE
        return Phase.RECOMPUTE if is_recomputing() else Phase.BACKWARD

    def _backward_site(self) -> Site:
        """That of the forward op which made the autograd node that is running."""
        forward = self.current.graph.differentiated() if self.current else None
        return NOWHERE if forward is None else forward.site

    def _fail(self, error: Exception) -> None:
        if not self.op_failed(error):
            self._pause(True)
            self.listeners.tracing_failed(error)

    # Compiled graphs

    def graph_begins(self, during: Lifetime, *, is_exact: bool) -> None:
        if self.current:
            during.on_close(setattr, self.current.graph, "replay", None)
            self.current.graph.replay, self._graph_began = Replay(is_exact), len(self.current.graph.nodes)

    def module_replayed(self, module: nn.Module, outputs: list[Any]) -> None:
        if self.current and self.is_tracing:
            self.listeners.send("after_module", module, outputs)

    def graph_ended(
        self, inputs: Sequence[Any], outputs: list[Any], replayed: list[Any] | None, limits: list[str]
    ) -> None:
        """The real graph has run. Each of its outputs takes the place of the replay's, if the replay got that far."""
        current = self.current
        if current is None:
            return
        for limit in limits:
            self.note_blind_spot(limit)
        if limits:
            self.tell("after_unseen_graph", tensors_in(outputs))
        with self._lock:
            self._tracer.run_hidden(untracked, self._link, current, inputs, outputs, replayed or [None] * len(outputs))

    def note_compiled_backward(self, number: int, backward: CompiledBackward) -> None:
        if self.current:
            self.current.compiled[number] = CompiledCall(backward, self.current.graph.nodes[self._graph_began :])

    def link(self, replayed: torch.Tensor, real: torch.Tensor, *, is_other_draw: bool = False) -> None:
        op = self.op_begins(COMPILED_OUTPUT, None, (replayed,), {"is_other_draw": is_other_draw})
        if op is not None:
            self.op_ended(op, real)

    def _link(self, current: Pass, inputs: Sequence[Any], outputs: list[Any], replayed: list[Any]) -> None:
        graph, given = current.graph, {dense.untyped_storage() for dense in map(plain, inputs) if dense is not None}
        pairs, unseen = [], []
        for part, real in zip(replayed, map(plain, map(once_arrived, outputs)), strict=True):
            if real is None or real.untyped_storage() in given:
                continue
            if part is None:
                unseen.append(real)
            else:
                pairs.append((part, real))
        floats = [(part, same_rows(real, part)) for part, real in pairs if real.is_floating_point()]
        is_same = all(_is_same(part, real) for part, real in floats)
        if graph.replay and is_same and not unseen and any(_is_telling(part) for part, _ in floats):
            graph.replay.is_exact = True
        drawn = set() if is_same else drawn_from(graph.nodes[self._graph_began :])
        for part, real in pairs:
            self.link(part, real, is_other_draw=not drawn.isdisjoint(graph.writers([part])))
        if unseen:
            phase = Phase.FORWARD if self.is_forward else Phase.RECOMPUTE
            graph.add_unseen(COMPILED_OUTPUT.name, self.modules.site(), phase, inputs, unseen, self._graph_began)

    # Events of torch's

    def before_module(self, module: nn.Module, args: Any) -> None:
        if not self.is_forward:
            return
        if self._outermost and self._outermost[0] == id(module) and module_calls_under_way() == 1:
            self._outermost = None  # its return was not heard, as while another thread was in a compiled call
        if self._outermost is None and self._is_guarded(module):
            self._note_own_call(outermost_module())
            self._outermost = id(module), records_gradients()
            self._model_called(module, self._outermost[1])
        self._tracer.update()

    def after_module(self, module: nn.Module, result: Any) -> None:
        if not self.is_forward:
            if not self._in_backward and self.current and self._is_lost_to_a_thread(module):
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
        if self._tracer.is_own_thread:
            if not SUITS_COMPILE:
                self.note_blind_spot(OLD_TORCH)
            if self._outermost is None and not self._in_backward and compiled_calls() <= own_frames:
                self._model_called(None, records_gradients())
            self._tracer.update(own_frames)

    def after_compiled_call(self) -> None:
        if self.is_forward and self._outermost is None and compiled_calls() <= 1:
            self._model_returned(None)
            self._tracer.update(1)

    def before_update(self, optimizer: Any) -> None:
        self._set_in_update(True)

    def after_update(self, optimizer: Any) -> None:
        self._set_in_update(False)

    def _set_in_update(self, in_update: bool) -> None:
        if self.is_forward:
            self._in_update = in_update
            self._tracer.update()

    def _listen_to_read_backs(self) -> None:
        """That takes a patch of `Tensor`, which a float32 run can do without."""
        if self.listeners.of("read_back"):
            self._hears_read_backs = True
            self._lifetime.listen(READ_BACKS, self._read_back)

    def _read_back(self, tensor: torch.Tensor) -> None:
        if self.is_tracing and self.is_forward and self._tracer in dispatch_modes():  # and so it is not our own
            self.tell("read_back", tensor)

    def _before_backward(self, call: BackwardCall, during: Lifetime) -> None:
        if self._in_backward if call.is_nested else self._tracer.is_own_thread:
            if self.current:
                self.tell("before_backward", call, during)
            if not call.is_nested:
                during.on_close(self._tracer.update)
                during.on_close(setattr, self, "_in_backward", False)
                self._in_backward = True
                self._tracer.override(during)

    def _is_lost_to_a_thread(self, module: nn.Module) -> bool:
        """On another thread: whether it runs a part of this pass. A server's threads each call the model themselves."""
        if not is_replica(module) and (not self._is_guarded(module) or Tracer.current().sessions):
            return False
        called = id(outermost_module())
        if called in self._called_here:
            return False
        self._called_elsewhere.add(called)
        return True

    def _note_own_call(self, module: object) -> None:
        self._called_here.add(id(module))
        self._called_elsewhere.discard(id(module))
        if THREADS in self.blind_spots and not self._called_elsewhere:
            self.blind_spots.remove(THREADS)

    def _is_guarded(self, module: nn.Module) -> bool:
        return self.modules.is_guarded(self.modules.names.get(id(module)))


def _is_same(replayed: torch.Tensor, real: torch.Tensor) -> bool:
    if replayed.dtype != real.dtype:
        return False
    if real.itemsize == 1:  # most ops have no kernel for 8 bits
        replayed, real = replayed.float(), real.float()
    return torch.allclose(replayed, real, 0, 0, equal_nan=True)


def _is_telling(output: torch.Tensor) -> bool:
    """Whether it would hardly be equal in two runs that round in different places."""
    return output.numel() > _FEW_VALUES or output.itemsize > 2


def _close_in_child() -> None:
    for session in list(_open):
        session._lock = threading.RLock()  # noqa: SLF001  # the thread that held it is not in the child
        session.close()


if hasattr(os, "register_at_fork"):  # a data loader's worker would keep the mode and the hooks for life
    os.register_at_fork(after_in_child=_close_in_child)
