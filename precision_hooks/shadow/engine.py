"""Runs each op again on shadows, and notes how far its result is from float32's."""

import threading
from dataclasses import dataclass

import torch

from ..compat.tensors import plain
from ..policy.precision import HALF
from ..trace.graph import OpGraph
from ..trace.op import Node, Op, Phase
from ..trace.op_table import AMPLIFYING, Kind
from ..util.memory import is_out_of_memory
from .measure import measure
from .rerun import may_run_twice
from .sampling import Budget
from .second_call import SecondCall
from .store import Store, can_shadow, wide


@dataclass(slots=True)
class Measured:
    """Of one op. The slices are places in the graph's numbers."""

    result: slice | None = None
    values: int = 0  # how many that covers
    inputs: tuple[slice, ...] = ()
    mixes_lost_shadows: bool = True  # then errors that its inputs share no longer cancel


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
