"""What 16-bit weights lose to rounding: of a first update, of all the run's updates, and of the weight decay."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ...facts import LARGE_SHARE, LostDecay, LostShare, Updates, UpdatesSoFar
from ...policy.formats import is_16_bit
from ..model.tensors import LiveTensor
from ..optimizer.first_update import MOST_TENSORS, FirstUpdate
from ..optimizer.schedule import Groups, next_sampled_step
from ..optimizer.simulator import innermost
from ..optimizer.whole_run import DecayTally, RunTally
from .base import EngineLimit, Monitor, Need, ProbeContext, unmet_needs


class UpdateProbe(Monitor):
    """Sampled steps wait on their device for the next check."""

    facts = (Updates, UpdatesSoFar, LostDecay)
    works_without_checks = True
    gap = EngineLimit(
        lambda traits: traits.fsdp_version == 1,
        "FSDP1 keeps the weights in flat parameters; use_orig_params=True shows them",
    )

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self._groups = Groups(context.inventory)
        parts = (self._groups, context.simulations, self.cannot)
        self._first, self._run, self._decay = FirstUpdate(*parts), RunTally(*parts), DecayTally(*parts)
        self._is_watching, self._every = context.run.options.watch_steps > 0, context.run.options.check_every
        self._first.is_over, self._is_sampling, self._due = not self._is_watching, False, 1.0
        self._has_narrow = False

    def update(self, optimizer: Any) -> None:
        step = self.context.progress.steps + 1
        if step < self._due and not self._is_watching:
            self._first.follow_rates(optimizer, step)
        elif innermost(optimizer) is optimizer:
            if not self._is_sampling:
                self._begin_sample(step)
            if self._has_narrow:
                groups = self._groups.read(optimizer, step, may_wait=self._is_watching)
                self._first.take(optimizer, groups, may_wait=self._is_watching)
                self._run.take(optimizer, groups)

    def tick(self) -> None:
        if self._is_sampling:
            self._is_sampling = False
            self._run.end_step()

    def verdict(self, blind_spots: Sequence[str]) -> None:
        self._is_watching, narrow = False, self._narrow()
        if reason := unmet_needs(self.context.run).get(Need.WATCH):
            self.cannot(reason)
        elif not all(live.is_whole for live in narrow):
            self.cannot(self.gap.reason)
        elif len(narrow) > MOST_TENSORS:
            self.cannot(f"{MOST_TENSORS:,} of {len(narrow):,} tensors were sampled")
        if packed := [t for t, _ in self.context.inventory.parameters() if t.trained and t.is_quantized]:
            self.cannot(f"{sum(t.size for t in packed):,} trained weights are quantized, and cannot be sampled")
        self._first.is_over |= not any(live.is_whole for live in narrow)
        self._tell(self._first.judge(final=False))

    def check(self, final: bool) -> None:
        """In this order, since lost decay is told only if the steps themselves survive."""
        context, narrow = self.context, self._narrow()
        if not narrow:
            return
        self._due = context.steps + 1 if self._due == math.inf and self._every else self._due  # unfrozen on the way
        for optimizer in map(innermost, context.inventory.optimizers):
            self._groups.read(optimizer, context.steps, may_wait=True)
        self._tell(self._first.judge(final=final))
        sizes = [live.fact.size for live in context.inventory.parameters() if live.fact.trained]
        told = list(
            self._run.judge([live for live in narrow if not context.run.excludes(live.fact)], context.steps, final)
        )
        if self._run.share is not None:
            share = LostShare(self._run.share, sum(live.fact.size for live in self._sampled()), sum(sizes))
            context.tell(share)
            self._tell(fact._replace(scope=share.scope) for fact in told)
        if self._every and (self._run.share or 0) < LARGE_SHARE:
            self._tell(self._decay.judge([live for live in narrow if live.is_whole], context.steps))

    def _begin_sample(self, step: int) -> None:
        self._is_sampling, narrow = True, self._narrow()
        self._first.begin_step([live for live in self._narrow(trained=False) if live.is_whole])
        if step >= self._due:
            self._due = next_sampled_step(step, self._every) if narrow and self._every else math.inf
            if self._due < math.inf:
                self._run.begin_step(step, self._sampled())
        self._has_narrow = bool(self._narrow(trained=False))

    def _sampled(self) -> list[LiveTensor]:
        floats = (live for live in self.context.inventory.parameters() if live.fact.trained and live.fact.is_float)
        return [
            live for live in floats if live.is_whole and live.fact.size and not self.context.run.excludes(live.fact)
        ]

    def _narrow(self, *, trained: bool = True) -> list[LiveTensor]:
        """The 16-bit tensors that take the updates themselves, or those that could."""
        engine = self.context.run.engine
        if engine and engine.master == torch.float32:
            return []
        halves = (live for live in self.context.inventory.tensors if is_16_bit(live.fact.dtype) and live.fact.is_float)
        return [live for live in halves if (live.fact.trained if trained else live.fact.requires_grad)]

    def _tell(self, facts: Iterable[object]) -> None:
        for fact in facts:
            self.context.tell(fact)
