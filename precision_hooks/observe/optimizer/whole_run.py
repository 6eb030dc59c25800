"""How much of all the optimizers' steps and weight decay, over the whole run, 16-bit weights lose to rounding."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ...compat.tensors import WeakTensor
from ...errors import CannotCheck
from ...facts import LARGE_SHARE, Key, LostDecay, TensorInfo, UpdatesSoFar
from ...policy.formats import is_16_bit
from ..model.tensors import LiveTensor
from .schedule import Judge, ParamGroup
from .simulator import OptimizerSimulator
from .updates import Movement, UpdateSample, pick, replay, take

_MOST_TENSORS = 16  # in one sampled step
_FEWEST_STEPS = 16  # before which only the first update is judged
_CONVERGED = 1 / 30  # of the largest gradient so far


@dataclass
class _Step:
    number: int
    turn: int
    picked: dict[int, tuple[TensorInfo, float]]  # by the tensor's id, with the number of weights that it stands for
    samples: list[tuple[ParamGroup, OptimizerSimulator, UpdateSample]] = field(default_factory=list)
    tensors: list[WeakTensor] = field(default_factory=list)  # one for each sample
    is_at_new_peak: bool = False


class RunTally(Judge):
    """Between two sampled steps, movement is taken to be linear."""

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.share: float | None = None  # of all updates up to the last check
        self._open: _Step | None = None
        self._pending: list[_Step] = []
        self._whole = self._last = Movement()
        self._since_peak = Movement()  # without the warm-up and the converged end, which both lose more, harmlessly
        self._by_tensor: dict[Key, Movement] = {}
        self._turn, self._last_step, self._largest_gradient = 0, 0, 0.0
        self._is_growing = self._has_told = False

    def begin_step(self, number: int, trained: list[LiveTensor]) -> None:
        self._turn += 1
        picked = {id(live.tensor): (live.fact, weights) for live, weights in pick(trained, _MOST_TENSORS, self._turn)}
        self._open = _Step(number, self._turn, picked)

    def take(self, optimizer: Any, groups: list[ParamGroup]) -> None:
        if (step := self._open) is None:
            return
        for group in groups:
            for tensor in (p for p in group.settings["params"] if id(p) in step.picked and p.grad is not None):
                fact, stands_for = step.picked.pop(id(tensor))
                try:
                    if sample := take(LiveTensor(fact, tensor), optimizer, stands_for=stands_for, turn=step.turn):
                        step.samples.append(
                            (group, OptimizerSimulator(optimizer, group.settings, tensor.device), sample)
                        )
                        step.tensors.append(WeakTensor(tensor))
                except CannotCheck as limit:
                    self._cannot_follow(fact, f"{group.simulator.name} is judged on its first step only: {limit}")

    def end_step(self) -> None:
        if (step := self._open) is not None:
            for (_, _, sample), tensor in zip(step.samples, step.tensors, strict=True):
                sample.read_result(tensor())
            step.is_at_new_peak, self._open = self.groups.note_trend(step.number), None
            self._pending.append(step)

    def judge(self, narrow: list[LiveTensor], steps: int, final: bool) -> Iterator[UpdatesSoFar]:
        while self._pending:
            self._add(self._pending.pop(0))
        if not (narrow and self._last_step):
            return
        if self.groups.note_trend(steps):
            self._since_peak = Movement()
        whole = self._whole.plus(self._last, steps - self._last_step)
        self.share = whole.share if whole.intended else None
        is_settled = self.groups.has_peaked and (final or not self._is_growing) and steps >= _FEWEST_STEPS
        if min(whole.share, self._since_peak.share) >= LARGE_SHARE and is_settled and not self._has_told:
            self._has_told = True
            shares = [(live.fact, self._by_tensor.get(live.fact.key, whole).share) for live in narrow]
            names = dict.fromkeys(group.simulator.name for group in self.groups.all.values())
            yield UpdatesSoFar(" and ".join(names), steps, whole.share, shares)

    def _add(self, step: _Step) -> None:
        if step.is_at_new_peak:
            self._since_peak = Movement()
        movements, now = list(self._measure(step)), Movement()
        for _, movement in movements:
            now = now.plus(movement)
        if not movements or not math.isfinite(sum(now)):  # as in a step that a fused optimizer skipped
            return
        steps, before = step.number - self._last_step, self._last if self._last_step else now
        self._whole = self._whole.plus(before, (steps - 1) / 2).plus(now, (steps + 1) / 2)
        self._largest_gradient = max(self._largest_gradient, min(now.gradient, self._last.gradient))  # not a spike
        if now.gradient > _CONVERGED * self._largest_gradient:
            self._since_peak = self._since_peak.plus(now, steps)
        for fact, movement in movements:
            self._by_tensor[fact.key] = self._by_tensor.get(fact.key, Movement()).plus(movement, steps)
        self._is_growing = now.intended > 1.25 * before.intended  # an optimizer may warm up inside itself
        self._last, self._last_step = now, step.number

    def _measure(self, step: _Step) -> Iterator[tuple[TensorInfo, Movement]]:
        alike: dict[object, tuple[ParamGroup, OptimizerSimulator, list[UpdateSample]]] = {}
        for group, simulator, sample in step.samples:
            if sample.after is not None:
                alike.setdefault((simulator.kind, simulator.rate), (group, simulator, []))[2].append(sample)
        for group, simulator, samples in alike.values():
            rate = None if simulator.rate is None else simulator.rate or 1e-3
            try:
                for sample, movement in zip(samples, replay(simulator, samples), strict=True):
                    dtype = sample.before.dtype
                    is_lost = movement.lost > 0 and is_16_bit(dtype)
                    is_lost = is_lost and not self.simulations.compensates(
                        group.simulator, sample.as_given, dtype, rate
                    )
                    yield sample.fact, movement if is_lost else movement._replace(lost=0.0)
            except CannotCheck as limit:
                for sample in samples:
                    self._cannot_follow(sample.fact, str(limit))

    def _cannot_follow(self, fact: TensorInfo, reason: str) -> None:
        if is_16_bit(fact.dtype):
            self.cannot(reason)


_NOTABLE = 0.005  # of the weights


@dataclass
class DecayTally(Judge):
    _judged: set[ParamGroup] = field(default_factory=set)

    def judge(self, narrow: list[LiveTensor], steps: int) -> Iterator[LostDecay]:
        by_id = {id(live.tensor): live for live in narrow}
        lost: dict[str, list[tuple[float, TensorInfo]]] = {}
        for group in [g for g in self.groups.all.values() if g.decay >= _NOTABLE and g not in self._judged]:
            self._judged.add(group)
            if members := [by_id[id(p)] for p in group.settings["params"] if id(p) in by_id]:
                fact, tensor = max(members, key=lambda live: live.fact.size)
                try:
                    if self.simulations.loses_decay(group.simulator, tensor, fact.dtype, group.decay / steps):
                        lost.setdefault(group.simulator.name, []).extend((group.decay, live.fact) for live in members)
                except CannotCheck as limit:
                    self.cannot(str(limit))
        for optimizer, tensors in lost.items():
            yield LostDecay(optimizer, steps, max(total for total, _ in tensors), [fact for _, fact in tensors])
