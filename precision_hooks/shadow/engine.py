"""Runs each op again on shadows, and notes how far its result is from float32's, or why that is not known."""

import functools
import threading
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import nn

from ..compat.dispatch import callers_autocast
from ..compat.distributed import fsdp_classes, shards
from ..compat.tensors import last_block, plain
from ..errors import CannotCheck
from ..facts import Site
from ..policy.formats import is_8_bit, is_low_precision
from ..trace.graph import OpGraph
from ..trace.modules import NOWHERE
from ..trace.op import Node, Op, Phase, tensors_in
from ..trace.op_table import AMPLIFYING, GROUPED_PRODUCTS, LAYERS, REPLAY_PART, STATISTICS, Kind, only_moves
from ..util.memory import is_out_of_memory
from .collectives import carry_error
from .counterparts import counterpart_of
from .masked_rows import follow_masked_rows, reads_rows
from .measure import Reading, measure, note_range_losses
from .own_choices import OwnChoices, works_with_masks
from .picks import forget_picks, take
from .products import unwritten
from .replayed import ReplayedOutputs
from .rerun import follows_real_run
from .sampling import FULL, Budget
from .second_call import Result, SecondCall, TooLarge, is_weight_cast, rounds
from .store import Store, can_shadow, wide
from .views import translate

_SLOPES = ("sgn", "sign")  # of an absolute value, which the shadow takes of its own values
_WEIGHT_SAMPLE = 1 << 14  # values of a weight that tell how its cast rounds


class Gap(Enum):
    """Why a value went on without its shadow."""

    SIZE = auto()  # not even a part of the op fits the budget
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
    is_sampled: bool = False  # only some of its result has a shadow, or only some of an input had one
    range_losses: slice | None = None  # of a cast to 8 bits: its `RangeLosses`


class _Doubt(NamedTuple):
    """A gap that there is only if a flag on the device says so."""

    node: int
    flag: slice
    gap: Gap
    reason: str


class Shadow:
    """Runs each op again in float32, from the first that gives fewer bits.

    It never writes to a real tensor, and keeps none alive.
    """

    def __init__(self, graph: OpGraph, budget: Budget) -> None:
        self.graph, self.budget = graph, budget
        self.measured: dict[int, Measured] = {}  # whole only after `settle`
        self._doubts: list[_Doubt] = []
        self.store = Store(budget.bytes, functools.partial(_doubt_overwritten, graph, self._doubts))
        self.unknown_from: tuple[int, Site, str] | None = None  # the op from which nothing is certain, and why
        self.ops = 0  # since the first that gave fewer bits
        self._early: dict[int, SecondCall | Measured | None] = {}  # by thread, for an op that has yet to run
        self._choices, self._replayed = OwnChoices(graph), ReplayedOutputs()
        self._narrow_weight_readers: list[int] = []
        self._may_be_sharded = bool(fsdp_classes())
        self._sharded: set[int] = set()
        self._has_rounded_weights = False

    def before_write(self, op: Op) -> None:
        for tensor in _dense(op.written):
            self.store.before_write(tensor)
        if _overwrites_its_input(op):
            self._early[threading.get_ident()] = self._call_again(op, op.written)

    def after_op(self, op: Op) -> None:
        if not (op.outputs and (self.ops or self._begins_with(op))):
            return
        node = op.node
        if node is None and plain(op.outputs[0]) is not None:  # it has returned its argument
            return
        if node is not None and op.info.kind is Kind.COMPILED:
            return self._take_over(op.args[0], op.outputs[0], node, **op.kwargs)
        if node is not None and op.info is REPLAY_PART:
            return self._hold(op.args[0], op.result, node)
        if node is not None and is_weight_cast(op, self.graph):
            return self._borrow(op.args[0], op.result, node)
        if STATISTICS[0] in op.info.arguments:
            self._forget_statistics(op)
        if node is not None and reads_rows(op):
            self._follow_masked_rows(op, node)
        is_early = op.info.written and _overwrites_its_input(op)
        call = self._early.pop(threading.get_ident(), None) if is_early else self._call_again(op, op.outputs)
        if node is not None:
            self._note(op, node, call)
        elif isinstance(call, Measured) and call.gap is Gap.KERNEL:  # its result cannot be followed
            self.lose_track(op.site, f"{op.name} {call.reason}")

    def lose_track(self, site: Site = NOWHERE, reason: str = "") -> None:
        """Any later op may read a value whose error is not known. Without a reason, the caller tells of it."""
        self.unknown_from = self.unknown_from or (len(self.graph.nodes), site, reason)

    def after_module(self, module: nn.Module) -> None:
        """FSDP may round the weights before it gathers them, and each rank knows only its own part of that."""
        if self._may_be_sharded and isinstance(module, fsdp_classes()) and id(module) not in self._sharded:
            self._sharded.add(id(module))
            self._has_rounded_weights |= any(
                each.gathered_as.itemsize < each.dtype.itemsize for each in shards([module])
            )

    def settle(self) -> None:
        """After the pass: wait for the numbers, and record the gaps that only they or later ops could show."""
        self._choices = OwnChoices(self.graph)
        forget_picks()
        translate.cache_clear()
        numbers, nodes = self.graph.read(), self.graph.nodes
        for node, flag, gap, reason in self._doubts:
            if numbers[flag][0]:
                self._record_gap(node, gap, reason)
        for at in self._narrow_weight_readers if self._has_rounded_weights else ():
            self._record_gap(at, Gap.FIGURES, "reads weights that FSDP has rounded before it gathered them")
        for at, measured in self.measured.items():
            if measured.result is None:
                continue
            reading = Reading(*numbers[measured.result])
            if reading.replaced:
                self._record_gap(at, Gap.FIGURES, "is finite only in the real run")
            if reading.overflowed and nodes[at].is_masked:  # a mask that overflows is as good as before
                harmful = reading.overflowed - reading.sunk if nodes[at].is_activation else 0.0
                numbers[measured.result] = reading._replace(overflowed=harmful)[: len(numbers[measured.result])]

    def _record_gap(self, at: int, gap: Gap, reason: str) -> None:
        measured = self.measured.setdefault(at, Measured())
        if measured.gap is None or gap is Gap.KERNEL:
            measured.gap, measured.reason = gap, reason

    def _begins_with(self, op: Op) -> bool:
        return any(is_low_precision(tensor.dtype) for tensor in op.outputs) or self._rounds(op, op.outputs)

    def _rounds(self, op: Op, results: list[torch.Tensor]) -> bool:
        """TF32 is on in many float32 runs and harms few, so only a full comparison looks at it."""
        if op.info.is_composed and callers_autocast(results[0].device.type)[0]:
            return True
        return rounds(op, results, counts_tf32=self.budget is FULL)

    def _note(self, op: Op, node: Node, call: SecondCall | Measured | None) -> None:
        self.ops += 1
        results = call.results() if isinstance(call, SecondCall) else []
        measured = self._keep(call, results, node) if isinstance(call, SecondCall) else call
        if measured is not None:
            self.measured[node.index] = measured
        if self.budget is FULL:
            self._choices.keep(op, call if isinstance(call, SecondCall) else None)
        elif isinstance(call, SecondCall) and call.left_sample:
            self._record_gap(node.index, Gap.FIGURES, "reads rows that are not in the sample")
        elif self.store.dropped and any(map(self._was_dropped, _dense(op.inputs))):
            self._record_gap(node.index, Gap.FIGURES, "reads a value whose shadow had to make room for newer ones")
        if self._may_be_sharded and (node.kind in LAYERS or not node.parents):
            self._note_narrow_weights(op, node)
        if op.info.kind is Kind.COLLECTIVE:
            carry_error(op, self.store, self.budget)
        elif op.info.written:
            shadowed = {id(result.tensor) for result in results}
            for tensor in _dense(op.written):
                if id(tensor) not in shadowed:
                    self.store.reset(tensor)

    def _was_dropped(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self.store.dropped and not self.store.has(tensor)

    def _note_narrow_weights(self, op: Op, node: Node) -> None:
        if any(is_low_precision(t.dtype) and self.graph.is_weight(t) for t in _dense(op.inputs)):
            self._narrow_weight_readers.append(node.index)

    def _follow_masked_rows(self, op: Op, node: Node) -> None:
        is_changed = follow_masked_rows(op, self.store, self.graph)
        if is_changed is not None:
            reason = "has rows that are masked throughout, and takes the real run's"
            self._doubts.append(_Doubt(node.index, self.graph.numbers.add(is_changed), Gap.FIGURES, reason))

    def _forget_statistics(self, op: Op) -> None:
        """In training, a norm has just written to them without saying so."""
        given = op.named(op.args, op.kwargs)
        if any(map(given.get, ("training", "use_input_stats", "train"))) or "stats" in op.name:
            for statistics in tensors_in(map(given.get, STATISTICS)):
                self.store.forget(statistics)

    def _keep(self, call: SecondCall, results: list[Result], node: Node) -> Measured | None:
        """Measure the first result, and store the shadows of all."""
        if not results:
            return None
        measured = Measured(mixes_lost_shadows=call.met_shadow and call.missed_shadow, is_sampled=call.is_sampled)
        if node.kind in AMPLIFYING and node.phase is Phase.FORWARD and not call.op.info.written:
            measured.inputs = self._measure_inputs(call, node)
        for at, (tensor, picks, real, shadow) in enumerate(results):
            if shadow.shape != real.shape or shadow.dtype != wide(real.dtype):
                self.store.reset(tensor)
                measured.gap, measured.reason = Gap.KERNEL, "gives another shape or dtype in float32"
                continue
            if at == 0:
                shadow = self._measure_result(call, results[0], node, measured)
            self.store.write(tensor, shadow, picks)
        return measured

    def _measure_inputs(self, call: SecondCall, node: Node) -> tuple[slice, ...]:
        """Attention's values are measured even without a shadow, since their size is the yardstick of its result."""
        found = []
        for tensor in _dense(tensors_in(call.op.args[:3])):
            if can_shadow(tensor) and (node.kind is Kind.ATTENTION or self.store.has(tensor)):
                writer, pair = self.graph.writer(tensor), call.input_pair(tensor, self.budget)
                is_masked = writer is not None and writer.is_masked
                found.append(measure(self.graph.numbers, *pair, without_masks=is_masked)[0])
        return tuple(found)

    def _measure_result(self, call: SecondCall, result: Result, node: Node, measured: Measured) -> torch.Tensor:
        """Returns the shadow that goes on."""
        op, (tensor, picks, real, shadow), numbers = call.op, result, self.graph.numbers
        if node.kind is Kind.ATTENTION and node.is_random:  # it adds the same error as without dropout
            shadow = shadow - call.without_shadows(self.budget) + real.detach()
            measured.gap, measured.reason = Gap.FIGURES, "has dropout"
        if node.kind is Kind.CAST and is_8_bit(node.dtype) and node.format is not None:
            source = op.inputs[0 if op.name == "type_as" else -1].detach().expand(tensor.shape)
            measured.range_losses = note_range_losses(numbers, take(source, picks) if picks else source, real)
        measured.values, is_amplifier = real.numel(), node.kind in AMPLIFYING
        garbage = unwritten(op.named(op.args, op.kwargs)) if op.name in GROUPED_PRODUCTS else None
        if garbage is None:
            measured.result, shadow = measure(numbers, real, shadow, l1=is_amplifier)
            return shadow
        garbage = take(garbage.expand(tensor.shape), picks) if picks else garbage
        real = real.detach().to(shadow.dtype)
        measured.result, shadow = measure(numbers, real.masked_fill(garbage, 0), shadow.masked_fill(garbage, 0))
        return real.where(garbage, shadow)

    def _borrow(self, weight: torch.Tensor, cast: torch.Tensor, node: Node) -> None:
        self.ops += 1
        self.store.borrow(cast, weight)
        real, exact = cast, weight
        if cast.numel() > _WEIGHT_SAMPLE:
            real, exact = last_block(cast, _WEIGHT_SAMPLE), last_block(weight, _WEIGHT_SAMPLE)
        reading = measure(self.graph.numbers, real, exact)[0]
        self.measured[node.index] = Measured(reading, real.numel(), mixes_lost_shadows=False)

    def _hold(self, output: torch.Tensor, end: torch.Tensor, node: Node) -> None:
        sample = self._replayed.hold(output, end, self.store, self.budget)
        if sample is not None:
            reading = measure(self.graph.numbers, sample.real, sample.exact)[0]
            self.measured[node.index] = Measured(reading, sample.real.numel(), is_sampled=True)
        elif self.store.has(output):
            self.measured[node.index] = Measured(gap=Gap.FIGURES, reason="has a sample that there is no room for")

    def _take_over(self, replayed: torch.Tensor, whole: torch.Tensor, node: Node, *, is_other_draw: bool) -> None:
        """A real output of compiled code gets the shadow of its replay's."""
        found = self._replayed.take(replayed, whole, self.store)
        if found is None:
            return
        (rows, sample), numbers = found, self.graph.numbers
        real, shadow = take(rows, sample.picks), sample.exact
        measured = Measured(values=real.numel(), is_sampled=real.numel() < whole.numel())
        self.measured[node.index] = measured
        if is_other_draw:  # the replay's error is all that is known
            shadow = real.to(shadow.dtype) + (shadow - sample.real.to(shadow.dtype))
            measured.gap, measured.reason = Gap.FIGURES, "draws its own random numbers"
        measured.result, mended = measure(numbers, real, shadow)
        if node.phase is Phase.FORWARD and node.replay and not is_other_draw:
            of_replay = measure(numbers, sample.real, shadow)[0]
            between = measure(numbers, real, sample.real.to(shadow.dtype))[0]
            node.replay.distances[node.index] = measured.result, of_replay, between
        self.store.write(rows, mended.clone(), sample.picks)

    def _call_again(self, op: Op, results: list[torch.Tensor]) -> SecondCall | Measured | None:
        """None where the real result is its own shadow. A `Measured` says why there is none."""
        if follows_real_run(op.info) and not (op.phase is Phase.BACKWARD and op.name in _SLOPES):
            return None
        inputs = op.inputs
        readable = [tensor for tensor in inputs if plain(tensor) is tensor]
        has_error = any(map(self.store.has, readable))
        choices = self._choices.read_by(op, readable) if self.budget is FULL else {}
        has_error |= bool(choices)
        if not any(map(_holds_fractions, results)) and not (has_error and works_with_masks(op) and self.budget is FULL):
            return self._moved_as_bits(op, readable) if has_error else None
        if not has_error and (op.info.kind is Kind.RANDOM or not self._rounds(op, results)):
            return None
        if op.info.kind is Kind.COLLECTIVE:
            return Measured(gap=Gap.RANKS) if has_error else None
        first = results[0]
        if first.is_meta or (not first.numel() and not op.info.written):
            return None
        obstacle = self._obstacle(op, inputs, readable, results)
        if obstacle:
            return _lost(obstacle)
        if first.is_floating_point() and not can_shadow(first):  # the exponents of block scales, which are a choice
            return None
        try:
            return SecondCall(op, self.store, self.graph, choices).run(self.budget)
        except TooLarge as limit:
            may_hide_fault = op.info.kind in (*LAYERS, *AMPLIFYING) or (rounds(op, results) and "loss" not in op.name)
            return Measured(gap=Gap.SIZE if may_hide_fault else Gap.FIGURES, reason=str(limit), is_sampled=True)
        except CannotCheck as limit:
            return _lost(str(limit))
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            return _lost("would not run in float32")

    def _obstacle(
        self, op: Op, inputs: list[torch.Tensor], readable: list[torch.Tensor], results: list[torch.Tensor]
    ) -> str:
        """Why the op cannot be run again, if that is known beforehand."""
        is_ordinary = len(readable) == len(inputs) and len(results) == 1 and type(results[0]) is torch.Tensor
        for tensor in () if is_ordinary and op.node is not None else (*inputs, *results):
            if plain(tensor) is not tensor and tensor.numel() and not tensor.is_meta:
                return f"is given a {_kind_of(tensor)}"
        if "non_blocking" in op.kwargs and results[0].is_cpu and not all(tensor.is_cpu for tensor in inputs):
            return "may still be copying"
        if op.phase is Phase.BACKWARD and any(self._was_saved_unseen(tensor, op) for tensor in readable):
            return "reads values that were saved out of sight"
        return ""

    def _moved_as_bits(self, op: Op, inputs: list[torch.Tensor]) -> Measured | None:
        """8-bit floats are often joined or copied as bytes, where no shadow can follow."""
        is_move = op.info.kind is Kind.CAST or only_moves(op.info) or op.info.kind is Kind.COLLECTIVE
        if is_move and any(not _holds_fractions(tensor) and self.store.has(tensor) for tensor in inputs):
            return Measured(gap=Gap.FIGURES, reason="moves floating-point values as integers")
        return None

    def _was_saved_unseen(self, tensor: torch.Tensor, op: Op) -> bool:
        """By a part of an op that arrived in one piece. Beside shadows, it would give nonsense."""
        may_have_error = tensor.requires_grad or ("backward" in op.name and tensor is not op.args[0])
        is_unknown = (
            tensor.is_floating_point() and not self.graph.is_weight(tensor) and self.graph.writer(tensor) is None
        )
        return is_unknown and may_have_error and not counterpart_of(op.info)


def _doubt_overwritten(graph: OpGraph, doubts: list[_Doubt], tensor: torch.Tensor, flag: torch.Tensor) -> None:
    writer = None if graph.is_weight(tensor) else graph.writer(tensor)
    if writer is not None:
        reason = "has its result overwritten by a kernel that shows no op"
        doubts.append(_Doubt(writer.index, graph.numbers.add(flag), Gap.KERNEL, reason))


def _lost(reason: str) -> Measured:
    return Measured(gap=Gap.KERNEL, reason=reason)


def _dense(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [dense for dense in map(plain, tensors) if dense is not None]


def _holds_fractions(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _kind_of(tensor: torch.Tensor) -> str:
    if tensor.is_nested:
        return "nested tensor"
    return type(tensor).__name__ if tensor.layout == torch.strided else "sparse tensor"


def _overwrites_its_input(op: Op) -> bool:
    if op.info.is_in_place or not op.info.written:
        return op.info.is_in_place
    written = {dense.untyped_storage() for dense in _dense(op.written)}
    return any(dense.untyped_storage() in written for dense in _dense(op.inputs))
