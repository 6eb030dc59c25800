"""Runs each op again on shadows, and notes how far its result is from float32's."""

import threading
from dataclasses import dataclass, field
from typing import Any

import torch

from ..compat.tensors import is_parameter, plain, storage_id
from ..policy.precision import HALF
from ..trace.graph import OpGraph
from ..trace.op import Node, Op, Phase, tensors_in
from ..trace.op_table import AMPLIFYING, SOFTMAXES, Kind, kind_in
from ..util.memory import is_out_of_memory
from .measure import MASK, may_be, measure
from .rerun import may_run_twice, rerun
from .sampling import Budget, last_rows, reduce_in_pieces
from .store import Store, can_shadow, wide


@dataclass(slots=True)
class Measured:
    """Of one op. The slices are places in the graph's numbers."""

    result: slice | None = None
    values: int = 0  # how many that covers
    inputs: tuple[slice, ...] = ()
    mixes_lost_shadows: bool = True  # then errors that its inputs share no longer cancel


_COPIED = 1 << 16  # values: `native_batch_norm` writes to its running statistics without saying so


@dataclass
class SecondCall:
    """After `run`, `shadows` stand for `reals`. Where there are none, the real results stand for themselves."""

    op: Op
    store: Store
    graph: OpGraph
    reals: list[torch.Tensor] = field(default_factory=list)
    shadows: list[torch.Tensor] = field(default_factory=list)
    input_readings: tuple[slice, ...] = ()
    _met_shadow: bool = False
    _missed_shadow: bool = False

    @property
    def mixes_lost_shadows(self) -> bool:
        return self._met_shadow and self._missed_shadow

    def run(self, inputs: list[torch.Tensor], results: list[torch.Tensor], budget: Budget) -> None:
        op, info, result = self.op, self.op.info, results[0]
        if info.kind is Kind.CAST and is_parameter(inputs[-1]) and result.numel() > budget.weight:
            return
        if self._fits(inputs, result, budget):
            self._call(op.args, results)
        elif info.name in ("mean", "sum") and result.numel() <= budget.activation and op.args[0].dtype in HALF:
            reduced = reduce_in_pieces(op.func, op.args, result, int(budget.other))
            self.reals, self.shadows = [result], [] if reduced is None else [reduced]
        elif smaller := last_rows(info, op.args, result, budget):
            self._call(smaller[0], [smaller[1]])

    def _fits(self, inputs: list[torch.Tensor], result: torch.Tensor, budget: Budget) -> bool:
        sizes = [tensor.numel() for tensor in inputs]
        if (largest := max((*sizes, result.numel()))) > budget.other or sum(sizes) > 2 * budget.other:
            return False
        if largest <= budget.activation:
            return True
        activations = [tensor.numel() for tensor in inputs if self.graph.is_activation(tensor)]
        makes_one = activations or kind_in(self.op.info, self.op.args) is Kind.MATMUL
        return not makes_one or max((*activations, result.numel())) <= budget.activation

    def _call(self, args: tuple[Any, ...], reals: list[torch.Tensor]) -> None:
        info, given = self.op.info, [self._shadow_of(value) for value in args]
        keywords = {name: self._shadow_of(value) for name, value in self.op.kwargs.items()}
        if self.op.phase is Phase.FORWARD and kind_in(info, args) in AMPLIFYING:
            self.input_readings = tuple(
                measure(self.graph.numbers, real, shadow, without_masks=info.name != "div")[0]
                for real, shadow in zip(args[:3], given, strict=False)
                if plain(real) is not None
                and can_shadow(real)
                and (info.kind is Kind.ATTENTION or self.store.has(real))
            )
        if info.name in SOFTMAXES and self._met_shadow and may_be(args[0].amin() <= MASK):
            given[0] = torch.where(args[0] <= MASK, args[0], given[0])
        if info.is_in_place:
            given[0] = given[0].clone()
        result = rerun(self.op, given, keywords, reals)
        if result is not None and info.name in ("add", "sub"):
            result = self._follow_mask(args, result)
        borrowed = set() if info.is_in_place else set(map(storage_id, tensors_in(given)))
        results = tensors_in(result if isinstance(result, tuple) else (result,))
        if info.kind is Kind.ATTENTION or len(results) != len(reals):  # the later ones may not line up
            results = results[: 3 if info.kind is Kind.ATTENTION and "backward" in info.name else 1]
        self.reals, self.shadows = reals, [each.clone() if storage_id(each) in borrowed else each for each in results]

    def _shadow_of(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._shadow_of(item) for item in value]
        if not isinstance(value, torch.Tensor):
            return wide(value) if isinstance(value, torch.dtype) else value
        if not self.op.info.reads_values:  # its storage may have been freed
            return torch.empty_like(value, dtype=wide(value.dtype))
        if value.numel() and can_shadow(value):
            if (shadow := self.store.read(value)) is not None:
                self._met_shadow = True
                return shadow
            self._missed_shadow |= self.graph.is_activation(value)
        if value.dtype in HALF:
            return value.float()
        return value.clone() if value.numel() <= _COPIED and not self.op.info.is_pointwise else value

    def _follow_mask(self, args: tuple[Any, ...], result: torch.Tensor) -> torch.Tensor:
        """A mask is meant to swallow the scores that it is added to. In float32 it might not."""
        operands = [value for value in args[:2] if plain(value) is not None]
        masks = [value for value in operands if not self.graph.is_activation(value)]
        if (len(operands), len(masks)) != (2, 1) or masks[0].dim() < 2 or not masks[0].is_floating_point():
            return result
        hidden = masks[0].abs() >= -MASK
        if not may_be(hidden.any()):
            return result
        return torch.where(hidden, getattr(torch, self.op.info.name)(*operands), result)


class Shadow:
    """It does nothing until an op has a 16-bit result. It never writes to a real tensor, and keeps none alive."""

    def __init__(self, graph: OpGraph, budget: Budget) -> None:
        self.graph, self.budget, self.store = graph, budget, Store(budget.bytes)
        self.measured: dict[int, Measured] = {}
        self.ops = 0  # since the first 16-bit result
        self.refused: set[str] = set()  # ops that would not run in float32
        self.met_subclasses = False
        self._before_write: dict[int, SecondCall | None] = {}  # by thread, for an in-place op that has yet to run

    def before_write(self, op: Op) -> None:
        is_shadowed = op.info.is_in_place and isinstance(op.args[0], torch.Tensor)
        is_shadowed = is_shadowed and (self.ops > 0 or op.args[0].dtype in HALF)
        self._before_write[threading.get_ident()] = self._call_again(op, [op.args[0]]) if is_shadowed else None

    def after_op(self, op: Op) -> None:
        if op.node is None or not (self.ops or op.node.dtype in HALF):
            return
        self.ops += 1
        call = (
            self._before_write.pop(threading.get_ident(), None) if op.info.written else self._call_again(op, op.outputs)
        )
        if call is not None:
            self._keep(call, op.node)
        elif op.info.written:
            for output in map(plain, op.outputs):
                if output is not None:
                    self.store.forget(output)

    def _keep(self, call: SecondCall, node: Node) -> None:
        measured = self.measured[node.index] = Measured(None, 0, call.input_readings, call.mixes_lost_shadows)
        for at, (real, shadow) in enumerate(zip(call.reals, call.shadows, strict=False)):
            if plain(real) is not real or not can_shadow(real):
                continue
            if shadow.shape != real.shape or shadow.dtype != wide(real.dtype):
                self.store.forget(real)
                continue
            if at == 0 and node.phase is Phase.FORWARD:
                may_be_mask = node.kind is Kind.CAST or not node.is_activation
                l1, measured.values = node.kind in AMPLIFYING, real.numel()
                measured.result, shadow = measure(self.graph.numbers, real, shadow, l1=l1, may_be_mask=may_be_mask)
            self.store.write(real, shadow)

    def _call_again(self, op: Op, results: list[torch.Tensor]) -> SecondCall | None:
        """None where the real result has to stand for its own shadow."""
        if not (may_run_twice(op.info) and can_shadow(first := results[0])):
            return None
        inputs = op.inputs
        if any(plain(tensor) is not tensor and not _is_empty(tensor) for tensor in (*inputs, first)):
            if first.dtype in HALF and type(first) is not torch.Tensor and op.info.kind is Kind.AMPLIFIER:
                self.met_subclasses = True
            return None
        if first.is_cpu and not all(tensor.is_cpu for tensor in inputs):  # the copy may still be on its way
            return None
        if first.dtype not in HALF and not any(map(self.store.has, inputs)):
            return None
        call = SecondCall(op, self.store, self.graph)
        try:
            call.run(inputs, results, self.budget)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            self.refused.add(op.name)
        return call if call.shadows else None


def _is_empty(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.numel()
