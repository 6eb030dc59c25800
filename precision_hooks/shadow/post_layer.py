"""A second shadow, which starts afresh from each layer's real result: it shows what a cast after that would cure."""

import torch

from ..compat.tensors import plain
from ..trace.graph import OpGraph
from ..trace.op import Node, Op
from ..trace.op_table import LAYERS, Kind, kind_in
from .engine import Measured, Shadow
from .picks import take
from .sampling import Budget
from .second_call import Result, SecondCall
from .store import Store, wide


class PostLayerShadow(Shadow):
    """Shadows the ops between layers, and measures nothing by itself."""

    def __init__(self, graph: OpGraph, budget: Budget) -> None:
        super().__init__(graph, budget)
        self.store = Store(budget.bytes, keeps_real=True)
        self._may_be_sharded = False

    def _call_again(self, op: Op, results: list[torch.Tensor]) -> SecondCall | None:
        if op.info.kind in LAYERS and kind_in(op.info, op.args) in LAYERS:
            return None
        if op.info.kind is Kind.CAST and self._casts_weight(op):
            return None
        call = super()._call_again(op, results)
        return call if isinstance(call, SecondCall) else None

    def _keep(self, call: SecondCall, results: list[Result], node: Node) -> Measured | None:
        is_one_sided = node.name in ("sub", "rsub") and not all(map(self.store.has, _dense(call.op.inputs)))
        for tensor, picks, real, shadow in results:
            if shadow.shape != real.shape or shadow.dtype != wide(real.dtype):
                self.store.reset(tensor)
            else:  # what equals a value of unknown origin may be the same rounding, done earlier
                self.store.write(tensor, shadow.where(real != 0, 0) if is_one_sided else shadow, picks)
        return None

    def _borrow(self, weight: torch.Tensor, cast: torch.Tensor, node: Node) -> None: ...

    def _hold(self, output: torch.Tensor, end: torch.Tensor, node: Node) -> None:
        self._replayed.hold(output, end, self.store, self.budget)

    def _take_over(self, replayed: torch.Tensor, whole: torch.Tensor, node: Node, *, is_other_draw: bool) -> None:
        found = self._replayed.take(replayed, whole, self.store)
        if found is not None:
            (rows, sample), dtype = found, found[1].exact.dtype
            shadow = take(rows, sample.picks).to(dtype) + (sample.exact - sample.real.to(dtype))
            self.store.write(rows, shadow, sample.picks)

    def _casts_weight(self, op: Op) -> bool:
        return any(map(self.graph.is_weight, _dense(op.inputs)))


def _dense(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if plain(tensor) is tensor]
