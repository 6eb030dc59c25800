"""16-bit running statistics: buffers that training updates without an optimizer."""

import torch

from ...facts import Key, RunningStatistics, TensorInfo
from ...policy.precision import HALF
from ..samples import sample, spread
from .base import Probe, ProbeContext


class StatisticsProbe(Probe):
    facts = (RunningStatistics,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._first = self._read()

    def step(self) -> None:
        now = self._read()
        changed = [
            fact
            for key, (fact, values) in now.items()
            if fact.dtype in HALF and key in self._first and self._first[key][0].shape == fact.shape
            if not torch.equal(self._first[key][1].to(values).nan_to_num(), values.nan_to_num())
        ]
        self.context.tell(RunningStatistics(changed))
        self.done = True

    def _read(self) -> dict[Key, tuple[TensorInfo, torch.Tensor]]:
        run = self.context.run
        vectors = [
            h
            for h in self.context.inventory.tensors
            if h.fact.is_buffer and h.fact.is_float and len(h.fact.shape or ()) == 1
        ]
        if not run.traits.casts_buffers:
            vectors = [live for live in vectors if live.fact.dtype in HALF]
        samples = ((live, sample(live.tensor, 32)) for live in spread(vectors, 4096))
        return {live.fact.key: (live.fact, values) for live, values in samples if values is not None}
