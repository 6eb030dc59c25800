"""Runs each op again on shadows, and notes how far its result is from float32's, or why that is not known."""

import functools
import threading
from dataclasses import dataclass
from enum import Enum, auto

import torch

from ..compat.dispatch import callers_autocast
from ..compat.tensors import last_block, plain, same_rows
from ..errors import CannotCheck
from ..facts import Site
from ..policy.precision import HALF
from ..trace.graph import OpGraph
from ..trace.op import Node, Op, Phase, tensors_in
from ..trace.op_table import AMPLIFYING, STATISTICS, Kind
from ..util.memory import is_out_of_memory
from .collectives import carry_error
from .counterparts import counterpart_of
from .measure import measure
from .rerun import follows_real_run
from .sampling import FULL, Budget
from .second_call import SecondCall, is_weight_cast
from .store import Store, can_shadow, wide

_SAMPLE = 1 << 16  # values of a large weight that tell its rounding


class Gap(Enum):
    """Why a value went on without its shadow."""

    SIZE = auto()  # beyond the budget
    KERNEL = auto()
    RANKS = auto()  # past a collective, only this rank's part of the error is known
    FIGURES = auto()  # it hides no fault of the pass, but some of the error


@dataclass(slots=True)
class Measured:
    """Of one op. The slices are places in the graph's numbers."""

    result: slice | None = None
    values: int = 0  # how many that covers
    inputs: tuple[slice, ...] = ()
    mixes_lost_shadows: bool = True  # then errors that its inputs share no longer cancel
    gap: Gap | None = None
    reason: str = ""


class Shadow:
    """It does nothing until an op has a 16-bit result. It never writes to a real tensor, and keeps none alive."""

    def __init__(self, graph: OpGraph, budget: Budget) -> None:
        self.graph, self.budget = graph, budget
        self.measured: dict[int, Measured] = {}
        # An op, and whether a kernel that shows none wrote to its result.
        self.overwritten: list[tuple[int, slice]] = []
        self.store = Store(budget.bytes, functools.partial(_note_overwritten, graph, self.overwritten))
        self.unknown_from: tuple[int, Site, str] | None = None  # the op from which nothing is certain, and why
        self.ops = 0  # since the first 16-bit result
        self._early: dict[int, SecondCall | Measured | None] = {}  # by thread, for an op that has yet to run

    def before_write(self, op: Op) -> None:
        if _overwrites_its_input(op):
            self._early[threading.get_ident()] = self._call_again(op, op.written)

    def after_op(self, op: Op) -> None:
        if not (op.outputs and (self.ops or self._rounds(op, op.outputs))):
            return
        if op.node is None and plain(op.outputs[0]) is not None:  # it has returned its argument
            return
        if op.node is not None and op.info.kind is Kind.COMPILED:
            return self._take_over(op.args[0], op.outputs[0], op.node, **op.kwargs)
        if op.node is not None and self.budget is FULL and op.node.size > _SAMPLE and is_weight_cast(op, self.graph):
            return self._borrow(op.args[0], op.result, op.node)
        if STATISTICS[0] in op.info.arguments:
            self._forget_statistics(op)
        is_early = op.info.written and _overwrites_its_input(op)
        call = self._early.pop(threading.get_ident(), None) if is_early else self._call_again(op, op.outputs)
        if op.node is None:
            if isinstance(call, Measured) and call.gap is Gap.KERNEL:  # its result cannot be followed
                self.unknown_from = self.unknown_from or (len(self.graph.nodes), op.site, f"{op.name} {call.reason}")
            return
        self.ops += 1
        measured = self._keep(call, op.node) if isinstance(call, SecondCall) else call
        if measured is not None:
            self.measured[op.node.index] = measured
        if op.info.kind is Kind.COLLECTIVE:
            carry_error(op, self.store, self.budget)
        elif op.info.written and not (isinstance(call, SecondCall) and call.pairs()):
            for output in map(plain, op.written):
                if output is not None:
                    self.store.forget(output)

    def _forget_statistics(self, op: Op) -> None:
        """In training, a norm has just written to them without saying so."""
        given = op.named(op.args, op.kwargs)
        if any(map(given.get, ("training", "use_input_stats", "train"))) or "stats" in op.name:
            for statistics in tensors_in(map(given.get, STATISTICS)):
                self.store.forget(statistics)

    def _keep(self, call: SecondCall, node: Node) -> Measured | None:
        measured, numbers = Measured(mixes_lost_shadows=call.met_shadow and call.missed_shadow), self.graph.numbers
        if not (pairs := call.pairs()):
            return None
        if node.kind in AMPLIFYING and node.phase is Phase.FORWARD:
            measured.inputs = tuple(
                measure(numbers, real, shadow, without_masks=node.name != "div")[0]
                for real, shadow in call.given
                if plain(real) is not None
                and can_shadow(real)
                and (node.kind is Kind.ATTENTION or self.store.has(real))
            )
        for at, (real, shadow) in enumerate(pairs):
            if shadow.shape != real.shape or shadow.dtype != wide(real.dtype):
                self.store.forget(real)
                measured.gap, measured.reason = Gap.KERNEL, "gives another shape or dtype in float32"
                continue
            if node.kind is Kind.ATTENTION and node.is_random:  # it adds the same error as without
                without = SecondCall(call.op, Store(0), self.graph).run(self.budget).pairs()[0][1]
                shadow, measured.gap, measured.reason = shadow - without + real.detach(), Gap.FIGURES, "has dropout"
            if at == 0 and node.phase is Phase.FORWARD:
                may_be_mask = node.kind is Kind.CAST or not node.is_activation
                l1, measured.values = node.kind in AMPLIFYING, real.numel()
                measured.result, shadow = measure(numbers, real, shadow, l1=l1, may_be_mask=may_be_mask)
            self.store.write(real, shadow)
        return measured

    def _borrow(self, weight: torch.Tensor, cast: torch.Tensor, node: Node) -> None:
        self.ops += 1
        self.store.borrow(cast, weight)
        parts = last_block(cast, _SAMPLE), last_block(weight, _SAMPLE)
        self.measured[node.index] = Measured(measure(self.graph.numbers, *parts)[0], parts[0].numel(), (), False)

    def _take_over(self, replayed: torch.Tensor, whole: torch.Tensor, node: Node, *, is_other_draw: bool) -> None:
        """A real output of compiled code gets the shadow of its replay's."""
        if not can_shadow(whole):
            return
        real, numbers, shadow = same_rows(whole, replayed), self.graph.numbers, self.store.read(replayed)
        if shadow is None:
            return
        measured = self.measured[node.index] = Measured(values=real.numel())
        if is_other_draw:  # the replay's error is all that is known
            shadow, measured.gap, measured.reason = (
                real + (shadow - replayed),
                Gap.FIGURES,
                "draws its own random numbers",
            )
        if node.phase is Phase.FORWARD:
            measured.result, mended = measure(numbers, real, shadow)
            if node.replay and not is_other_draw:
                others = (measure(numbers, *pair)[0] for pair in ((replayed, shadow), (real, replayed.float())))
                node.replay.distances[node.index] = measured.result, next(others), next(others)
            shadow = mended
        self.store.write(real, shadow.clone())

    def _call_again(self, op: Op, results: list[torch.Tensor]) -> SecondCall | Measured | None:
        """None where the real result is its own shadow. A `Measured` says why there is none."""
        inputs = op.inputs
        if follows_real_run(op.info) or not any(map(_holds_fractions, results)):
            return None
        tensors = [tensor for tensor in (*inputs, *results) if tensor.numel()]
        readable = [tensor for tensor in inputs if plain(tensor) is tensor]
        has_error = any(map(self.store.has, readable))
        if not (has_error or self._rounds(op, results)) or (op.info.kind is Kind.RANDOM and not has_error):
            return None
        if op.info.kind is Kind.COLLECTIVE:
            return Measured(gap=Gap.RANKS) if has_error else None
        if opaque := [tensor for tensor in tensors if plain(tensor) is not tensor and not tensor.is_meta]:
            return _lost(f"is given a {_kind_of(opaque[0])}")
        if not can_shadow(first := results[0]) and first.is_floating_point() and first.itemsize == 1:
            return _lost("rounds to 8 bits") if has_error else None
        if first.is_meta or (not first.numel() and not op.info.written):
            return None
        if first.is_cpu and not all(tensor.is_cpu for tensor in inputs) and "non_blocking" in op.kwargs:
            return _lost("may still be copying")
        if op.info.kind is Kind.CAST and self.graph.is_weight(inputs[-1]) and first.numel() > self.budget.weight:
            return None
        if op.phase is Phase.BACKWARD and any(self._was_saved_unseen(tensor, op) for tensor in readable):
            return _lost("reads values that were saved out of sight")
        try:
            call = SecondCall(op, self.store, self.graph).run(self.budget)
        except CannotCheck as limit:
            return _lost(str(limit))
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            return _lost("would not run in float32")
        return Measured(gap=Gap.SIZE) if call.is_too_large else call

    def _rounds(self, op: Op, results: list[torch.Tensor]) -> bool:
        if op.info.is_composed and callers_autocast(results[0].device.type)[0]:
            return True
        return any(tensor.dtype in HALF for tensor in results)

    def _was_saved_unseen(self, tensor: torch.Tensor, op: Op) -> bool:
        """By a part of an op that arrived in one piece. Beside shadows, it would give nonsense."""
        may_have_error = tensor.requires_grad or ("backward" in op.name and tensor is not op.args[0])
        is_unknown = (
            tensor.is_floating_point() and not self.graph.is_weight(tensor) and self.graph.writer(tensor) is None
        )
        return is_unknown and may_have_error and not counterpart_of(op.info)


def _note_overwritten(graph: OpGraph, notes: list[tuple[int, slice]], tensor: torch.Tensor, flag: torch.Tensor) -> None:
    if not graph.is_weight(tensor) and (node := graph.writer(tensor)):
        notes.append((node.index, graph.numbers.add(flag)))


def _lost(reason: str) -> Measured:
    return Measured(gap=Gap.KERNEL, reason=reason)


def _holds_fractions(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _kind_of(tensor: torch.Tensor) -> str:
    return (
        "nested tensor"
        if tensor.is_nested
        else "sparse tensor"
        if tensor.layout != torch.strided
        else type(tensor).__name__
    )


def _overwrites_its_input(op: Op) -> bool:
    if op.info.is_in_place or not op.info.written:
        return op.info.is_in_place
    written = {dense.untyped_storage() for dense in map(plain, op.written) if dense is not None}
    return any(dense.untyped_storage() in written for dense in map(plain, op.inputs) if dense is not None)
