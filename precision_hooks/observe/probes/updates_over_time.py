"""How much of all the optimizers' work, over the whole run, 16-bit weights lose to rounding."""

import math
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from ...compat.tensors import untracked
from ...errors import CannotCheck
from ...facts import LARGE_SHARE, Key, TensorInfo, UpdatesSoFar
from ...policy.precision import HALF
from ..model.tensors import LiveTensor
from ..optimizer.schedule import RateTrend, next_sampled_step
from ..optimizer.simulator import OptimizerSimulator, innermost
from ..optimizer.updates import Movement, UpdateSample, pick, replay, take
from .base import Probe, ProbeContext
from .updates import narrow_weights

_MOST_TENSORS = 16  # in one sampled step
_FEWEST_STEPS = 16  # before which only the first update is judged
_CONVERGED = 1 / 30  # of the largest gradient so far


@dataclass
class _Group:
    """One parameter group in a sampled step."""

    simulator: OptimizerSimulator
    first_simulator: OptimizerSimulator  # from the first time that the group was sampled
    samples: list[UpdateSample]


@dataclass
class _Step:
    number: int
    turn: int
    picked: dict[int, tuple[TensorInfo, float]]  # by the tensor's id, with the number of weights that it stands for
    is_at_new_peak: bool
    groups: list[_Group] = field(default_factory=list)
    under_way: list[tuple[UpdateSample, "weakref.ref[torch.Tensor]"]] = field(default_factory=list)


class UpdatesOverTimeProbe(Probe):
    """Sampled steps wait on their device for the next check. Between two of them, movement is taken to be linear."""

    facts = (UpdatesSoFar,)
    is_light = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._due, self._turn = 1.0, 0
        self._open: _Step | None = None
        self._pending: list[_Step] = []
        self._first_simulators: dict[tuple[int, int], OptimizerSimulator] = {}
        self._rate = RateTrend()
        self._whole = Movement()
        self._since_peak = Movement()  # without the warm-up and the converged end, which both lose more, harmlessly
        self._by_tensor: dict[Key, Movement] = {}
        self._last, self._last_step = Movement(), 0
        self._largest_gradient = 0.0
        self._is_growing = self._has_told = False

    @property
    def wants_update(self) -> bool:
        return self.context.steps + 1 >= self._due

    def update(self, optimizer: Any) -> None:
        if not self.wants_update or innermost(optimizer) is not optimizer:
            return
        if (step := self._open or self._begin()) is None:
            return
        for index, group in enumerate(optimizer.param_groups):
            if picked := [p for p in group["params"] if id(p) in step.picked and p.grad is not None]:
                simulator = OptimizerSimulator(optimizer, group, picked[0].device)
                first = self._first_simulators.setdefault((id(optimizer), index), simulator)
                step.groups.append(_Group(simulator, first, samples := []))
                for parameter in picked:
                    fact, stands_for = step.picked.pop(id(parameter))
                    try:
                        if sample := take(LiveTensor(fact, parameter), stands_for, optimizer, step.turn):
                            samples.append(sample)
                            step.under_way.append((sample, weakref.ref(parameter)))
                    except CannotCheck as limit:
                        self._cannot_follow(fact, f"{simulator.name} is judged on its first step only: {limit}")

    def tick(self) -> None:
        if self._open:
            self._end(self._open)

    def check(self, final: bool) -> None:
        narrow = self._narrow()
        if narrow and self._due == math.inf:  # they were unfrozen or cast on the way
            self._due = self.context.steps + 1
        pending, self._pending = self._pending, []
        for step in pending:
            self._add(step)
        if not (narrow and self._last_step):
            return
        if self._rate.read(self.context.inventory.optimizers, self.context.steps, may_wait=True):
            self._since_peak = Movement()
        whole = self._whole.plus(self._last, self.context.steps - self._last_step)
        self.context.lost_share = whole.share if whole.meant else None
        is_large = min(whole.share, self._since_peak.share) >= LARGE_SHARE
        is_settled = self._rate.has_peaked and (final or not self._is_growing)
        if is_large and is_settled and self.context.steps >= _FEWEST_STEPS and not self._has_told:
            self._has_told = True
            shares = [(held.fact, self._by_tensor.get(held.fact.key, whole).share) for held in narrow]
            names = dict.fromkeys(simulator.name for simulator in self._first_simulators.values())
            self.context.tell(UpdatesSoFar(" and ".join(names), self.context.steps, whole.share, shares))

    def _narrow(self) -> list[LiveTensor]:
        return [held for held in narrow_weights(self.context) if not self.context.run.excludes(held.fact)]

    def _begin(self) -> _Step | None:
        context = self.context
        if not self._narrow() or not context.run.options.check_every:
            self._due = math.inf
            return None
        self._turn += 1
        trained = [h for h in context.inventory.parameters() if h.fact.trained and h.fact.is_float and h.fact.size]
        trained = [held for held in trained if held.is_whole and not context.run.excludes(held.fact)]
        picked = {id(held.tensor): (held.fact, n) for held, n in pick(trained, _MOST_TENSORS, self._turn)}
        is_higher = self._rate.read(context.inventory.optimizers, context.steps + 1, may_wait=not context.steps)
        self._open = _Step(context.steps + 1, self._turn, picked, is_higher)
        return self._open

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _end(self, step: _Step) -> None:
        with untracked():
            for sample, parameter in step.under_way:
                sample.read_result(parameter())
        self._open, self._due = None, next_sampled_step(step.number, self.context.run.options.check_every)
        self._pending.append(step)

    def _add(self, step: _Step) -> None:
        if step.is_at_new_peak:
            self._since_peak = Movement()
        movements, now = self._measure(step), Movement()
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
        self._is_growing = now.meant > 1.25 * before.meant  # an optimizer may warm up inside itself
        self._last, self._last_step = now, step.number

    def _measure(self, step: _Step) -> list[tuple[TensorInfo, Movement]]:
        alike: dict[object, _Group] = {}
        for group in step.groups:  # hundreds of groups may differ only in their names
            key = (group.simulator.kind, group.simulator.rate)
            merged = alike.setdefault(key, _Group(group.simulator, group.first_simulator, []))
            merged.samples += [sample for sample in group.samples if sample.after is not None]
        movements = []
        for group in (group for group in alike.values() if group.samples):
            try:
                for sample, movement in zip(group.samples, replay(group.simulator, group.samples), strict=True):
                    is_lost = movement.lost > 0 and not self._compensates(group, sample)
                    movements.append((sample.fact, movement if is_lost else movement._replace(lost=0.0)))
            except CannotCheck as limit:
                for sample in group.samples:
                    self._cannot_follow(sample.fact, str(limit))
        return movements

    def _compensates(self, group: _Group, sample: UpdateSample) -> bool:
        like = sample.gradient.to_sparse(1) if sample.is_sparse else sample.gradient
        dtype, rate = sample.before.dtype, None if group.simulator.rate is None else group.simulator.rate or 1e-3
        return dtype not in HALF or self.context.simulations.compensates(group.first_simulator, like, dtype, rate)

    def _cannot_follow(self, fact: TensorInfo, reason: str) -> None:
        if fact.dtype in HALF:
            self.cannot(reason)
