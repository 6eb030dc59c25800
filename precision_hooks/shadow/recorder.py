"""The shadow of one pass, from its first op to what it found."""

import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..compat.dispatch import hidden_from_modes
from ..compat.distributed import once_arrived
from ..compat.events import BackwardCall
from ..compat.graph import TooDeep
from ..compat.patching import Lifetime
from ..compat.tensors import plain, untracked
from ..compat.walk import unwrap
from ..facts import ChangedChoice, Fault, Outcome
from ..report.table import Table
from ..trace.graph import walk
from ..trace.listeners import Listener, Pass
from ..trace.modules import NOWHERE
from ..trace.op import Op, Phase
from ..trace.op_table import Kind, users_name
from ..util.memory import Headroom, is_out_of_memory
from .backward import hook_graph
from .engine import Shadow
from .errors import ErrorGraph
from .jumps import amplifications
from .outcomes import Outcomes
from .output import is_outermost, outputs_of
from .overflows import hidden_overflows, non_finite_loss
from .sampling import FULL, LIGHT
from .shares import Shares
from .tally import Tally


@dataclass(frozen=True)
class Recording:
    faults: tuple[Fault, ...]
    outcomes: tuple[Outcome, ...]
    table: Table | None
    shadowed: float | None  # the share of the ops that lead to the loss
    limits: tuple[str, ...]  # what was not compared, and why
    device_type: str
    weight_dtype: torch.dtype | None  # of the trained model, where modules were measured
    is_undecided: bool  # a later step's pass could show more


class Recorder(Listener):
    """A full one also follows the backward pass, and measures the modules' outputs and the gradients.

    In a `whole_script` loading the models is shadowed only lightly, and the table leaves out what does not lead to the
    loss.
    """

    def __init__(self, current: Pass, *, full: bool, whole_script: bool = False) -> None:
        self.current, self.follows_backward = current, full
        self.shadow = Shadow(current.graph, FULL if full and not whole_script else LIGHT)
        self._tally = Tally(self.shadow) if full else None
        self._shares = Shares(self.shadow) if full else None
        self._is_whole_script = self._is_loading = whole_script
        self._outcomes = Outcomes(self.shadow, full=full)
        self._trains = self._awaits_backward = False
        self._headroom, self._lock = Headroom(), threading.RLock()
        self._failure: Exception | None = None
        self._limits: list[str] = []
        self._losses: list[int] = []
        self._results: list[int] = []  # of the models, which stand for the loss if there is none
        self._device_type = "cpu"
        self._weight_dtype: torch.dtype | None = None

    def expect_backward(self, loss: torch.Tensor) -> None:
        """For a light one: let its shadows go before the gradients need room."""
        self._safely(self._note_losses, [loss])
        self.shadow.store.clear()

    def finish(self, losses: Sequence[torch.Tensor] = ()) -> Recording:
        """Read the numbers. Raises what went wrong inside the shadow, if anything did."""
        self._safely(self._note_losses, losses)
        self.shadow.store.clear()
        self._measure_output()
        only_for_loss = self._is_whole_script and bool(self._losses)
        if not self._awaits_backward:
            untracked(self._safely, self._outcomes.note_survivors)
        self._outcomes.tail.store.clear()
        if self._failure is not None:
            raise self._failure
        roots = self._losses or self._results or self._compiled_results()
        graph = ErrorGraph(self.shadow, roots, self.current.modules, () if only_for_loss else self._outcomes.leaving)
        faults: tuple[Fault, ...] = tuple(non_finite_loss(graph))
        if not graph.non_finite_roots:
            faults = (*hidden_overflows(graph), *amplifications(graph))
        outcomes, table = () if graph.non_finite_roots else tuple(self._outcomes.facts(graph)), None
        if self._tally and self._shares:
            table = self._tally.table(graph, faults, self._shares, only_for_loss=only_for_loss)
            table = dataclasses.replace(table, choices=self._outcomes.choices.for_table(graph))
        return Recording(
            faults,
            outcomes,
            table,
            graph.gaps.share_shadowed(graph.leads_to_loss),
            (*self._limits, *self._gaps(graph)),
            self._device_type,
            self._weight_dtype,
            self._outcomes.results.has_exact_zeros(graph) or any(map(_is_near_miss, outcomes)),
        )

    def _gaps(self, graph: ErrorGraph) -> Iterator[str]:
        gradients = [node.index for node in self._tally.gradient_makers if node] if self._tally else []
        relevant = graph.leads_to_loss | set(walk(gradients, graph.parents))
        yield from graph.gaps.describe(relevant, for_figures=self._tally is not None)
        if self._tally and self.shadow.ops and not all(self._tally.gradient_makers):
            yield "some gradients are sparse, or come from code that was not traced"
        for node in (graph.nodes[at] for at in graph.unsure[:1]):
            where = f"{users_name(node.name)} at {node.site.line}"
            yield f"{where} loses its digits in eager code; whether it does compiled is not known"

    def before_write(self, op: Op) -> None:
        self._safely(self._outcomes.before_write, op)
        self._safely(self.shadow.before_write, op)
        if self._shares and not self._is_loading:
            self._safely(self._shares.before_write, op)

    def after_op(self, op: Op) -> None:
        if not op.outputs:
            return
        if self._is_loading and op.site.module:
            self._is_loading, self.shadow.budget, self.shadow.store.budget = False, FULL, FULL.bytes
            self.shadow.measured = {at: each for at, each in self.shadow.measured.items() if not each.gap}
        if not op.outputs[0].is_cpu:
            self._device_type = op.outputs[0].device.type
        elif self.shadow.budget is FULL and self._headroom.is_short(op.outputs[0], self.shadow.store.bytes):
            self.free_memory()
        self._safely(self._outcomes.after_op, op)
        self._safely(self.shadow.after_op, op)
        if not self._awaits_backward and op.trains and op.phase is Phase.FORWARD:
            self._awaits_backward = any(tensor.requires_grad for tensor in op.inputs)
        if self._is_whole_script and op.trains and op.site.is_guarded and not self._trains:
            self._trains, self._shares = True, Shares(self.shadow)  # an evaluation before it does not count
        if self._shares and not self._is_loading:
            self._safely(self._shares.after_op, op)

    def after_module(self, module: nn.Module, result: Any) -> None:
        if self._tally:
            with hidden_from_modes():
                untracked(self._safely, self._note_output, self._tally, module, result)

    def read_back(self, tensor: torch.Tensor) -> None:
        self._safely(self._outcomes.read_back, tensor)

    def before_backward(self, call: BackwardCall, during: Lifetime) -> None:
        self._awaits_backward &= not call.trains
        if self._tally is None:
            return
        if call.trains and not call.is_nested:
            self._safely(self._note_losses, call.outputs if call.scaler is None else [call.loss])
            self._measure_output()
        try:
            hook_graph(call.outputs, self.current, self._on_gradient if call.trains else None, during)
        except TooDeep as limit:
            self._limits.append(f"the gradients were not compared: {limit}")
            self.follows_backward = False

    def free_memory(self) -> bool:
        """Go on lightly, or, if it is light already, not at all."""
        with self._lock:
            if self._shares and len(self._shares.tape):
                self._shares.tape.drop()
                self._limits.append("memory ran short, so the shares were not measured; a smaller batch gives them")
                return True
            store, was_full = self.shadow.store, self.shadow.budget is FULL
            had_shadows = store.bytes > 0
            store.clear()
            self._outcomes.tail.store.clear()
            self.shadow.budget, store.budget = LIGHT, LIGHT.bytes
            if was_full:
                self._limits.append(
                    "memory ran short, so from there on large tensors were only sampled and the gradients were not "
                    "compared; a smaller batch gives the full comparison"
                )
            elif not self._limits or "memory" not in self._limits[-1]:
                self._limits.append("memory ran short, so some shadows were dropped")
            self.shadow.unknown_from = self.shadow.unknown_from or (len(self.current.graph.nodes), NOWHERE, "")
            return had_shadows

    def _measure_output(self) -> None:
        if self._shares:
            untracked(self._safely, self._shares.measure, self._losses if self._is_whole_script else [])

    def _safely(self, work: Callable[..., None], *args: Any) -> None:
        with self._lock:
            try:
                if self._failure is None:
                    work(*args)
            except Exception as error:
                if is_out_of_memory(error):
                    self.free_memory()
                else:
                    self._failure = error
                    self.shadow.store.clear()

    def _note_output(self, tally: Tally, module: nn.Module, result: Any) -> None:
        modules, outputs = self.current.modules, outputs_of(result)
        if id(module) not in modules.names:
            modules.site()  # which names a stranger
        if not outputs or (named := modules.names.get(id(module))) is None:
            return
        is_replayed = self.current.graph.replay is not None
        if not is_replayed and (self._is_whole_script or modules.is_guarded(named)) and is_outermost(module, modules):
            if self._shares:
                self._shares.add_output(module, result, outputs[0])
            self._results += self.current.graph.makers_of(outputs)
            weight = max(module.parameters(), key=torch.numel, default=None)
            if modules.is_guarded(named) and weight is not None:
                self._weight_dtype = weight.dtype
        if unwrap(module) is module or "_orig_mod" in dict(module.named_children()):  # no hook is inside that wrapper
            tally.add_output(named, type(unwrap(module)).__name__, outputs[0], is_replayed=is_replayed)

    def _compiled_results(self) -> list[int]:
        """A compiled function may call the model, and then no hook shows its output."""
        return [node.index for node in self.current.graph.nodes if node.kind is Kind.COMPILED and not node.is_read]

    def _note_losses(self, losses: Sequence[Any]) -> None:
        tensors = [tensor for loss in losses if (tensor := plain(once_arrived(loss))) is not None]
        self._losses += self.current.graph.makers_of(tensors)
        if self._tally and tensors:
            self._tally.add_loss(tensors[0])

    def _on_gradient(self, gradient: torch.Tensor) -> None:
        if self._tally:
            with hidden_from_modes():
                untracked(self._safely, self._tally.add_gradient, gradient)


def _is_near_miss(outcome: Outcome) -> bool:
    return isinstance(outcome, ChangedChoice) and outcome.is_noise and not outcome.changed
