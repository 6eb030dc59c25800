"""Whether autocast's cache of cast weights outlives a step."""

import torch
from torch import nn

from ...compat.dispatch import callers_autocast
from ...facts import StaleCache
from ...policy.precision import HALF
from ...trace.sites import here
from ...trace.tracer import Op
from ..lowered import LOWERED_OPS
from .base import Need, Probe, ProbeContext


class CacheProbe(Probe):
    """Leaves a tensor of its own in autocast's cache at one step, and looks for it at the next."""

    facts = (StaleCache,)
    needs = (Need.OPS,)
    ops = LOWERED_OPS | {"_to_copy"}

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._marker: torch.Tensor | None = None
        self._cache_in_use = False
        self._cast: set[int] = set()
        self._cast_earlier: set[int] = set()

    def op(self, op: Op) -> None:
        if op.name != "_to_copy":
            self._cache_in_use = self._cache_in_use or callers_autocast(op.args[0].device.type)[1]
        elif isinstance(op.args[0], nn.Parameter) and op.result.dtype in HALF:
            self._cast.add(id(op.args[0]))

    def step(self) -> None:
        if not _inside_autocast_block():
            self._marker = None
        elif self._cache_survived() and self._cache_in_use and not self.context.run.is_sharded:
            trained = [
                h for h in self.context.inventory.parameters() if h.fact.trained and h.fact.dtype == torch.float32
            ]
            if self._cast_earlier:
                trained = [held for held in trained if id(held.tensor) in self._cast_earlier]
            elif self._cast or self.context.compiled:
                trained = []
            if stale := [held.fact for held in trained if id(held.tensor) not in self._cast]:
                self.context.tell(StaleCache(stale, here({}).line))
        self._cast_earlier, self._cast, self._cache_in_use = self._cast_earlier | self._cast, set(), False

    def verdict(self) -> None:
        if self.context.steps == 1 and self._marker is not None:
            self.cannot("the one watched step was inside an autocast block, and it takes two to tell")

    def _cache_survived(self) -> bool:
        fresh = self._marker is None
        if self._marker is None:
            self._marker = torch.zeros(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
        before = self._marker.item()
        self._marker.fill_(before + 1)
        with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16, cache_enabled=True):
            seen = torch.mm(self._marker, torch.ones(1, 1, dtype=torch.bfloat16, device="cpu")).item()
        return not fresh and seen != before + 1


def _inside_autocast_block() -> bool:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0
