"""A second shadow, which starts afresh from each layer's real result: it shows what a cast after that would cure."""

import torch

from ..compat.tensors import plain, same_rows
from ..trace.graph import OpGraph
from ..trace.op import Node, Op
from ..trace.op_table import LAYERS, MOVES, Kind, kind_in
from .engine import Measured, Shadow
from .sampling import Budget
from .second_call import SecondCall
from .store import Store, can_shadow, wide


class PostLayerShadow(Shadow):
    """Shadows the ops between layers, and measures nothing by itself."""

    def __init__(self, graph: OpGraph, budget: Budget) -> None:
        super().__init__(graph, budget)
        self.store = Store(budget.bytes)

    def _call_again(self, op: Op, results: list[torch.Tensor]) -> SecondCall | None:
        if kind_in(op.info, op.args) in LAYERS or (op.info.kind is Kind.CAST and self._casts_weight(op)):
            return None
        if op.name in MOVES and not any(map(self.store.has, self._dense(op.inputs))):
            return None
        call = super()._call_again(op, results)
        return call if isinstance(call, SecondCall) else None

    def _keep(self, call: SecondCall, node: Node) -> Measured | None:
        is_one_sided = node.name in ("sub", "rsub") and not all(map(self.store.has, self._dense(call.op.inputs)))
        for real, shadow in call.pairs():
            if shadow.shape != real.shape or shadow.dtype != wide(real.dtype):
                self.store.forget(real)
            else:  # what equals a value of unknown origin may be the same rounding, done earlier
                self.store.write(real, shadow.where(real != 0, 0) if is_one_sided else shadow)
        return None

    def _borrow(self, weight: torch.Tensor, cast: torch.Tensor, node: Node) -> None: ...

    def _take_over(self, replayed: torch.Tensor, whole: torch.Tensor, node: Node, *, is_other_draw: bool) -> None:
        if can_shadow(whole) and (shadow := self.store.read(replayed)) is not None:
            self.store.write(real := same_rows(whole, replayed), real + (shadow - replayed))

    def _casts_weight(self, op: Op) -> bool:
        return any(map(self.graph.is_weight, self._dense(op.inputs)))

    @staticmethod
    def _dense(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor for tensor in tensors if plain(tensor) is tensor]
