"""How much of an optimizer's first update, at its peak rate, survives rounding to the weights' dtype."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...errors import CannotCheck
from ...facts import TensorInfo, Updates
from ..model.tensors import LiveTensor
from ..samples import size_for, spread
from .schedule import Judge, ParamGroup
from .simulator import isolated
from .updates import UpdateSample, take

MOST_TENSORS = 2048


@dataclass
class FirstUpdate(Judge):
    """Judges each group once: when it has shown a gradient, and its rate has stopped rising."""

    is_over: bool = False
    _candidates: dict[int, TensorInfo] = field(default_factory=dict)  # by the tensor's id
    _samples: dict[ParamGroup, dict[int, UpdateSample]] = field(default_factory=dict)  # of those that wait
    _judged: set[ParamGroup] = field(default_factory=set)
    _settled: set[int] = field(default_factory=set)  # tensors whose sample is known to have a usable gradient
    _rising: dict[int, list[ParamGroup]] = field(default_factory=dict)  # by the optimizer's id
    _saw_gradient: bool = False  # on any weight. If 16-bit ones then never get one, they are not trained

    def begin_step(self, narrow: list[LiveTensor]) -> None:
        self._candidates = {id(live.tensor): live.fact for live in spread([] if self.is_over else narrow, MOST_TENSORS)}

    def take(self, optimizer: Any, groups: list[ParamGroup], *, may_wait: bool) -> None:
        """Without waiting, it cannot know whether a gradient is of any use."""
        groups = [group for group in groups if group not in self._judged and self._candidates]
        for group in groups:
            for tensor in (p for p in group.settings["params"] if p.grad is not None and id(p) not in self._settled):
                self._saw_gradient, fact = True, self._candidates.get(id(tensor))
                samples = self._samples.setdefault(group, {}) if fact else {}
                size = size_for(len(self._candidates))
                new = fact and take(
                    LiveTensor(fact, tensor), optimizer, values=size, may_wait=may_wait, with_state=False
                )
                if new and (not may_wait or _is_usable(new.gradient)):
                    samples[id(tensor)] = _better(samples.get(id(tensor)), new)
                    if may_wait:
                        self._settled.add(id(tensor))
        self._rising[id(optimizer)] = groups

    def follow_rates(self, optimizer: Any, step: int) -> None:
        """At every step, so as not to miss the peak."""
        if groups := self._rising.get(id(optimizer)):
            groups[:] = [group for group in groups if group.is_rising]
            for group in groups:
                group.read(step, may_wait=False)

    def judge(self, *, final: bool) -> Iterator[Updates]:
        if self.is_over:
            return
        for group, samples in self._samples.items():
            self._samples[group] = {k: s for k, s in samples.items() if k in self._settled or _is_usable(s.gradient)}
        waits = not final and any(group.is_rising for group in self._samples)  # so that one finding names them all
        alike: dict[object, tuple[ParamGroup, list[UpdateSample]]] = {}  # hundreds may differ only in their names
        for group in [group for group, samples in self._samples.items() if samples and not (waits or group.is_rising)]:
            merged = alike.setdefault((group.simulator.kind, group.declared), (group, []))[1]
            merged += self._samples.pop(group).values()
            self._judged.add(group)
        lost: dict[str, list[tuple[TensorInfo, float, float | None]]] = {}
        for group, merged in alike.values():
            try:
                lost.setdefault(group.simulator.name, []).extend(self._shares(group, merged))
            except CannotCheck as limit:
                self.cannot(str(limit))
        yield from (Updates(optimizer, shares) for optimizer, shares in lost.items())
        self.is_over = bool(self._judged) and not self._samples
        if final and any(self._samples.values()):
            self.cannot("the learning rate was still rising when the run ended")
        elif final and not self._judged and (self._samples or not self._saw_gradient):
            self.cannot("no update with a finite, non-zero gradient was seen")

    def _shares(self, group: ParamGroup, samples: list[UpdateSample]) -> list[tuple[TensorInfo, float, float | None]]:
        """For each tensor, the share of the update's size that falls on weights which stay as they were."""
        rate, sizes = group.declared or None, [s.gradient.square().mean().sqrt().item() for s in samples]
        for sample, size in zip(samples, sizes, strict=True):
            if 0 < size < 1e-6:  # from a zero initialisation upstream, as with LoRA. It will grow
                sample.gradient = sample.gradient * (max(sizes) / size)
        with isolated(*(sample.before.device for sample in samples)):
            changes = group.simulator.changes([s.before.float() for s in samples], [s.as_given for s in samples], rate)
        shares = []
        for sample, change in zip(samples, changes, strict=True):
            weights, moves = sample.before, change.abs() * (sample.gradient != 0)
            total = moves.sum().item()
            if 0 < total < math.inf:
                share = (moves * ((weights.float() + change).to(weights.dtype) == weights)).sum().item() / total
                if share <= 0.5 or not self.simulations.compensates(
                    group.simulator, sample.as_given, weights.dtype, rate
                ):
                    shares.append((sample.fact, share, rate))
        return shares


def _is_usable(gradient: torch.Tensor) -> torch.Tensor:
    """Whether it is finite, and not zero."""
    return gradient.abs().max().log().isfinite()


def _better(old: UpdateSample | None, new: UpdateSample) -> UpdateSample:
    """The first of the two with a usable gradient, chosen on the device."""
    if old is None or (old.before.shape, old.before.dtype) != (new.before.shape, new.before.dtype):
        return new
    keeps = _is_usable(old.gradient)
    weights = old.before.where(keeps, new.before)
    return replace(old, before=weights, gradient=old.gradient.where(keeps, new.gradient))
