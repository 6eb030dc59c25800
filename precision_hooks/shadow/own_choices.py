"""Where a gradient goes, when the shadow's forward pass has chosen for itself.

A maximum, a clamp or an absolute value picks among shadows, so its gradient must go where that pick went. The real
run's index or mask would hide what a tie in 16 bits does to the gradient. An index that goes on to other ops, as a
router's does, stays the real run's.
"""

import math

import torch

from ..compat.tensors import plain
from ..trace.graph import OpGraph
from ..trace.op import Op, Phase, flat
from .second_call import SecondCall
from .store import Store


class OwnChoices:
    """Holds the indices and masks of second calls, for a comparison that follows the backward pass."""

    def __init__(self, graph: OpGraph) -> None:
        self._graph, self._store = graph, Store(math.inf)

    def read_by(self, op: Op, inputs: list[torch.Tensor]) -> dict[int, torch.Tensor]:
        """What stands for each index or mask among the inputs of a backward op, by its `id`."""
        found = {}
        for tensor in filter(self._store.has, inputs) if op.phase is Phase.BACKWARD else ():
            maker, differentiated = self._graph.writer(tensor), self._graph.differentiated()
            if maker is None or differentiated is None:
                continue
            # A checkpoint makes the indices again, at the same place.
            is_its_own = (maker.name, maker.site.line) == (differentiated.name, differentiated.site.line)
            is_wanted = works_with_masks(op) if maker.phase is Phase.BACKWARD else is_its_own
            own = self._store.read(tensor) if is_wanted else None
            if own is not None:
                found[id(tensor)] = own
        return found

    def keep(self, op: Op, call: SecondCall | None) -> None:
        """Once the real op has run. Beside values that have no shadow, a test for equality would give nonsense."""
        for tensor in op.written if op.info.written else ():
            if plain(tensor) is tensor:
                self._store.forget(tensor)
        if call is None or (call.missed_shadow and op.phase is Phase.BACKWARD):
            return
        for real, own in zip(flat(op.result), call.returned, strict=False):
            is_choice = isinstance(own, torch.Tensor) and own.dtype in (torch.int64, torch.bool)
            dense = plain(real) if is_choice else None
            if dense is not None and (own.shape, own.dtype) == (dense.shape, dense.dtype):
                self._store.write(dense, own)


def works_with_masks(op: Op) -> bool:
    """Whether it may be a test in a backward formula, a count of where one holds, or a use of either."""
    return op.phase is Phase.BACKWARD and (op.info.is_pointwise or op.name == "sum")
