"""One comparison from start to finish. It feeds torch's events to the shadow, and keeps its failures from the run."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..compat.capture import in_cuda_graph
from ..compat.dispatch import hidden_from_modes
from ..compat.events import BACKWARD, COMPILED_CALLS, MODULE_CALLS, SCALING, STEPS
from ..compat.frames import compiled_calls
from ..compat.tensors import plain, untracked, without_function_modes
from ..compat.walk import unwrap
from ..facts import Fault, Named
from ..report.table import Table
from ..trace.tracer import SUITS_COMPILE, Op, Tracer
from .backward import hook_graph
from .engine import Shadow
from .errors import Graph
from .jumps import amplifications
from .memory import Headroom, is_out_of_memory
from .overflows import hidden_overflows, spoiled_loss
from .places import Places
from .sampling import FULL, LIGHT
from .tally import Tally, tensors_of

_EAGER = "compiled code ran eagerly; its fused kernels round less often than this"
_COMPILED = "compiled code stays compiled, so its ops are not seen, nor any module from then on"
_recording: "weakref.WeakSet[Recorder]" = weakref.WeakSet()


@dataclass(frozen=True)
class Recording:
    facts: tuple[Fault, ...]
    table: Table | None
    limits: tuple[str, ...]  # what was not compared, and why
    device_type: str
    weight_dtype: torch.dtype | None  # of the trained model, where modules were measured


class Recorder:
    """A full one also follows the backward pass, and measures the modules' outputs and the gradients.

    In a `whole_script` compiled code runs eagerly, loading the models is shadowed only lightly, and the table leaves
    out what does not lead to the loss.
    """

    def __init__(self, modules: Mapping[int, Named], *, full: bool, whole_script: bool = False) -> None:
        self.shadow = Shadow(Places(modules), FULL if full and not whole_script else LIGHT)
        self.failure: Exception | None = None
        self.saw_compiled_code = self.saw_backward = self._is_listening = self._resumes = False
        self.on_op: Callable[[], bool] = lambda: True  # it says whether this op is to be shadowed
        self._tally = Tally(self.shadow) if full else None
        self._runs_eagerly = self._is_loading = whole_script
        self._tracer, self._headroom = Tracer.current(), Headroom()
        self._lock, self._hooks = threading.RLock(), ExitStack()
        self._thread = threading.get_ident()
        self._limits: list[str] = []
        self._losses: list[int] = []
        self._results: list[int] = []  # of the outermost modules, which stand for the loss if there is none
        self._unscaled_loss: torch.Tensor | None = None
        self._weight_dtype: torch.dtype | None = None
        self._depth = 0
        self._is_wanted: dict[int, bool] = {}

    def start(self, *, saw_compiled_code: bool = False, inside_op: bool = False) -> None:
        _recording.add(self)
        self.saw_compiled_code = saw_compiled_code or compiled_calls() > 0
        try:
            self._tracer.rescuers.append(self._rescue)
            self._hooks.callback(self._tracer.rescuers.remove, self._rescue)
            self._hooks.callback(BACKWARD.add(self._around_backward))
            self._hooks.callback(SCALING.add(self._on_scale))
            self._hooks.callback(COMPILED_CALLS.add(self))
            if not self.saw_compiled_code:  # dynamo would trace these
                self._hooks.callback(MODULE_CALLS.add(self))
                if self._tally is None:
                    self._hooks.callback(STEPS.add(self))
            self.listen(True)
            if not inside_op:
                self._tracer.settle()
        except BaseException:
            self.close(inside_op=inside_op)
            raise

    def listen(self, on: bool) -> None:
        can_listen = self in _recording and (SUITS_COMPILE or self._runs_eagerly or not self.saw_compiled_code)
        self._is_listening = on and can_listen and self.failure is None
        self._tracer.show(self, self._is_listening)

    def close(self, *, inside_op: bool = False) -> None:
        _recording.discard(self)
        self.listen(False)
        self._hooks.close()
        if not inside_op:
            self._tracer.settle()
        self.shadow.store.clear()
        self._unscaled_loss = None

    def finish(self, loss: torch.Tensor | None = None) -> Recording:
        """Stop, and read the numbers. Raises what went wrong inside the shadow, if anything did."""
        try:
            with untracked(), hidden_from_modes():
                if loss is not None:
                    self._safely(self._note_losses, [loss])
                numbers = self.shadow.numbers.read()
        finally:
            self.close()
        if self.failure is not None:
            raise self.failure
        shadow, has_loss = self.shadow, self.saw_backward or loss is not None
        graph = Graph(shadow.nodes, numbers, self._losses if has_loss else self._results, shadow.places)
        facts: tuple[Fault, ...] = tuple(spoiled_loss(graph))
        if not graph.spoiled_roots:
            facts = (*hidden_overflows(graph), *amplifications(graph))
        if refused := sorted({node.op for at, node in enumerate(graph.nodes) if at in graph.matters} & shadow.refused):
            self._limits.append(f"{', '.join(refused)} would not run in float32")
        if self.saw_compiled_code and self._tally:
            self._limits.append(_EAGER if self._runs_eagerly else _COMPILED)
        if shadow.met_subclasses:
            self._limits.append("ops on tensor subclasses, such as DTensor, have no float32 shadow")
        table = self._tally.table(graph, facts, only_for_loss=self._runs_eagerly and has_loss) if self._tally else None
        return Recording(facts, table, tuple(self._limits), shadow.device_type, self._weight_dtype)

    # Optimizers. Of several, the later ones step after the next pass has been opened

    def before_update(self, optimizer: Any) -> None:
        self._resumes |= self._is_listening
        self.listen(False)
        self._tracer.settle()

    def after_update(self, optimizer: Any) -> None:
        if self._resumes:  # not if this pass was opened inside the step, as by the inner one of a wrapped optimizer
            self._resumes = False
            self.listen(True)
            self._tracer.settle()

    # The tracer

    def before_op(self, op: Op) -> None:
        is_wanted = self._may_compute() and self.on_op()
        self._is_wanted[threading.get_ident()] = is_wanted
        if is_wanted:
            self._safely(self.shadow.before_op, op)

    def after_op(self, op: Op) -> None:
        if self._is_wanted.get(threading.get_ident(), True):
            if self.shadow.budget is FULL and self._headroom.is_short(op.result, self.shadow.store.bytes):
                self._release_memory()
            self._safely(self.shadow.after_op, op)

    def _rescue(self, error: Exception) -> bool:
        """The real op has failed. If our shadows took its memory, it gets another try."""
        return is_out_of_memory(error) and self._release_memory()

    def _release_memory(self) -> bool:
        """Go on lightly, or, if it is light already, not at all. Returns whether that freed anything."""
        with self._lock:
            held, was_full = self.shadow.store.bytes, self.shadow.budget is FULL
            self.shadow.store.shrink(0)
            self.shadow.budget = LIGHT
            self.shadow.store.shrink(LIGHT.held)
            if was_full:
                self._limits.append(
                    "memory ran short, so from there on large tensors were only sampled and the gradients were not "
                    "compared; a smaller batch gives the full comparison"
                )
            elif not self._limits or "memory" not in self._limits[-1]:
                self._limits.append("memory ran short, so some shadows were dropped")
            if self._tally:
                self._tally.is_whole = False
            return held > 0

    def _may_compute(self) -> bool:
        """Compiled code reuses its buffers unseen, and an op of ours would join a CUDA graph that is being captured."""
        if in_cuda_graph():
            return False
        return self._runs_eagerly or not (self.saw_compiled_code and compiled_calls())

    def _safely(self, work: Callable[..., None], *args: Any) -> None:
        with self._lock, without_function_modes():
            try:
                if self.failure is None:
                    work(*args)
            except Exception as error:
                if is_out_of_memory(error):
                    self._release_memory()
                else:
                    self.failure = error
                    self.listen(False)
                    self.shadow.store.clear()

    # Modules

    def before_module(self, module: nn.Module) -> None:
        self._depth += threading.get_ident() == self._thread
        if self._is_loading:
            self._is_loading, self.shadow.budget, self.shadow.store.budget = False, FULL, FULL.held

    def after_module(self, module: nn.Module, args: Any, result: Any) -> None:
        if threading.get_ident() == self._thread:
            self._depth -= 1
            if self._tally and not self.shadow.in_backward and self._may_compute():
                with untracked(), hidden_from_modes():
                    self._safely(self._note_output, self._tally, module, result)

    def _note_output(self, tally: Tally, module: nn.Module, result: Any) -> None:
        places, outputs = self.shadow.places, list(tensors_of(result))
        if id(module) not in places.modules:
            places.meet_caller()
        if not outputs or (named := places.modules.get(id(module))) is None:
            return
        if (self._runs_eagerly or named.model not in places.strangers) and (self._depth <= 0 or not named.name):
            self._results += self.shadow.writers(outputs)
            if (
                places.is_guarded(named)
                and (weight := max(module.parameters(), key=torch.numel, default=None)) is not None
            ):
                self._weight_dtype = weight.dtype
        if unwrap(module) is module:  # a wrapper has the name of what it wraps
            tally.add_output(
                named, type(module).__name__, next((tensor for tensor in outputs if tensor.dim()), outputs[0])
            )

    def before_compiled_module(self) -> None:
        self.before_compiled_call(0)

    def before_compiled_call(self, own_frames: int) -> None:
        self.saw_compiled_code = True
        if not self._runs_eagerly:
            MODULE_CALLS.remove(self)
            STEPS.remove(self)
            if not SUITS_COMPILE:
                self.listen(False)
                self._tracer.settle(own_frames)

    # The backward pass

    def _on_scale(self, scaler: Any, outputs: Any) -> None:
        if isinstance(outputs, torch.Tensor):
            self._unscaled_loss = outputs

    def _note_losses(self, losses: list[Any]) -> None:
        tensors = [tensor for loss in losses if (tensor := plain(loss)) is not None]
        self._losses += self.shadow.writers(tensors)
        if self._tally and tensors:
            self._tally.add_loss(tensors[0])

    @contextmanager
    def _around_backward(self, outputs: Any, trains: bool) -> Iterator[None]:
        was_in_backward = self.shadow.in_backward  # reentrant checkpointing
        if not was_in_backward and threading.get_ident() != self._thread:
            yield
            return
        with ExitStack() as stack:
            if self._tally is None:
                stack.callback(self._tracer.settle)
                stack.callback(self.listen, self._is_listening)
                self.listen(False)
                stack.enter_context(self._tracer.aside(from_all=False))
            else:
                self._safely(hook_graph, outputs, self._on_gradient if trains else None, stack)
                if trains and not was_in_backward:
                    losses = list(outputs) if self._unscaled_loss is None else [self._unscaled_loss]
                    self.saw_backward, self._unscaled_loss = True, None
                    with untracked(), hidden_from_modes():
                        self._safely(self._note_losses, losses)
            stack.callback(setattr, self.shadow, "in_backward", was_in_backward)
            self.shadow.in_backward = True
            yield

    def _on_gradient(self, gradient: torch.Tensor) -> None:
        if self._tally and self._may_compute():
            with untracked(), hidden_from_modes():
                self._safely(self._tally.add_gradient, gradient)


def _close_in_child() -> None:
    for recorder in list(_recording):
        recorder.close()


if hasattr(os, "register_at_fork"):  # a data loader's worker would keep the mode for life
    os.register_at_fork(after_in_child=_close_in_child)
