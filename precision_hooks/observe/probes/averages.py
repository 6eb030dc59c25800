"""16-bit tensors that training updates without an optimizer: moving averages and running statistics."""

import os
from typing import NamedTuple

import torch

from ...compat.tensors import version
from ...compat.walk import places
from ...facts import Average, Key, RunningStatistics, TensorInfo
from ...policy.precision import HALF
from ..samples import sample, spread
from ..tensors import LiveTensor, read_tensors
from .base import Need, Probe, ProbeContext

_SIZE = 256
_MOST_TENSORS = 256


class _Seen(NamedTuple):
    step: int
    version: int
    values: torch.Tensor | None = None  # read only once the tensor has been written to
    follows: Key | None = None


class AverageProbe(Probe):
    facts = (Average,)
    needs = (Need.WHOLE_WEIGHTS,)
    is_light = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._seen = {held.fact.key: _Seen(0, version(held.tensor)) for held in self._candidates()}

    def step(self) -> None:
        self.check(final=False)

    def check(self, final: bool) -> None:
        candidates = self._candidates()
        trained = (
            {held.fact.key: held for held in self.context.inventory.held if held.fact.trained} if candidates else {}
        )
        written = [
            h for h in candidates if version(h.tensor) != self._seen.setdefault(h.fact.key, _Seen(0, -1)).version
        ]
        far = stuck = steps = 0
        for held in spread(written, _MOST_TENSORS):
            before, values = self._seen[held.fact.key], sample(held.tensor, _SIZE) if version(held.tensor) else None
            if before.version < 0 or before.values is None or before.follows not in trained or values is None:
                follows = _closest(held.fact, values, trained) if before.version >= 0 else None
                self._seen[held.fact.key] = _Seen(
                    self.context.steps, version(held.tensor), values if follows else None, follows
                )
            elif self.context.steps - before.step >= 2 and version(held.tensor) - before.version >= 2:
                target = sample(trained[before.follows].tensor, _SIZE)
                if target is not None and target.shape == values.shape and before.values.dtype == values.dtype:
                    is_far = (target.to(values.device) - values.float()).abs() > 8 * _spacing(values)
                    far += int(is_far.sum())
                    stuck += int((is_far & (values == before.values.to(values.device))).sum())
                    steps = self.context.steps - before.step
                self._seen[held.fact.key] = _Seen(self.context.steps, version(held.tensor), values, before.follows)
        if far:
            followers = [h.fact for h in written if len(written) > _MOST_TENSORS or self._seen[h.fact.key].follows]
            self.context.tell(Average(followers, far, stuck, steps))

    def _candidates(self) -> list[LiveTensor]:
        ours = self.context.inventory.held
        others = self.context.host.other_modules()
        known = {id(held.tensor) for held in ours} if others else set()
        extra = [
            h for label, m in others.items() for h in read_tensors(label, list(places(m))) if id(h.tensor) not in known
        ]
        return [
            held
            for held in (*ours, *extra)
            if held.fact.dtype in HALF and not held.fact.trained and held.fact.shape and not held.tensor.is_inference()
            if not held.fact.is_buffer or len(held.fact.shape) > 1
        ]


def _spacing(values: torch.Tensor) -> torch.Tensor:
    return values.float().abs().log2().floor().exp2() * torch.finfo(values.dtype).eps


def _closest(fact: TensorInfo, values: torch.Tensor | None, trained: dict[Key, LiveTensor]) -> Key | None:
    """The trained tensor that these values are a copy of, roughly. Names only order the search."""

    def shared_ending(key: Key) -> int:
        return len(os.path.commonprefix([key[1][::-1], fact.name[::-1]]))

    alike = sorted((key for key, held in trained.items() if held.fact.shape == fact.shape), key=shared_ending)
    for key in alike[::-1][:32] if values is not None else ():
        other = sample(trained[key].tensor, _SIZE)
        if values is not None and other is not None and other.shape == values.shape:
            other = other.to(values.device, torch.float32)
            if (other - values.float()).norm() <= 0.7 * other.norm():
                return key
    return None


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
            for h in self.context.inventory.held
            if h.fact.is_buffer and h.fact.is_float and len(h.fact.shape or ()) == 1
        ]
        if not (run.engine and run.engine.name == "FSDP1"):  # it casts buffers at the first forward pass
            vectors = [held for held in vectors if held.fact.dtype in HALF]
        samples = ((held, sample(held.tensor, 32)) for held in spread(vectors, 4096))
        return {held.fact.key: (held.fact, values) for held, values in samples if values is not None}
