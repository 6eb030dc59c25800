"""Whether autocast's cache of cast weights outlives a step."""

from collections.abc import Sequence

import torch
from torch import nn

from ...compat.dispatch import callers_autocast
from ...facts import StaleCache
from ...policy.formats import is_16_bit
from ...trace.modules import users_line
from ...trace.op import Op
from ...trace.op_table import FLEX
from ...util.state import autocast_depth
from .base import Need, Probe, ProbeContext


class CacheProbe(Probe):
    """Leaves a tensor of its own in autocast's cache at one step, and looks for it at the next."""

    facts = (StaleCache,)
    needs = (Need.OPS,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._marker: torch.Tensor | None = None
        self._cache_in_use = self._is_compiled = False
        self._cast: set[int] = set()
        self._cast_earlier: set[int] = set()

    def after_op(self, op: Op) -> None:
        self._is_compiled |= op.is_compiled
        if op.is_compiled:  # it casts its weights at every call
            return
        if op.info.is_lowered and op.trains and op.info is not FLEX:
            self._cache_in_use = self._cache_in_use or callers_autocast(op.inputs[0].device.type)[1]
        elif (
            op.name == "_to_copy" and op.trains and isinstance(op.args[0], nn.Parameter) and is_16_bit(op.result.dtype)
        ):
            self._cast.add(id(op.args[0]))

    def step(self) -> None:
        if not autocast_depth():
            self._marker = None
        elif self._cache_survived() and self._cache_in_use and not self.context.run.is_sharded:
            trained = [
                h for h in self.context.inventory.parameters() if h.fact.trained and h.fact.dtype == torch.float32
            ]
            if self._cast_earlier:
                trained = [live for live in trained if id(live.tensor) in self._cast_earlier]
            elif self._cast or self._is_compiled:
                trained = []
            if stale := [live.fact for live in trained if id(live.tensor) not in self._cast]:
                self.context.tell(StaleCache(stale, users_line()))
        self._cast_earlier, self._cast, self._cache_in_use = self._cast_earlier | self._cast, set(), False

    def verdict(self, blind_spots: Sequence[str]) -> None:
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
