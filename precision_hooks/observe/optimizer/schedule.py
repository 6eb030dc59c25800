"""Which steps of a run are sampled, and how each parameter group's learning rate has gone so far."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ..model.inventory import Inventory, rate_of
from .simulator import OptimizerSimulator
from .trials import Simulations


def next_sampled_step(step: int, check_every: int) -> int:
    """Steps 1, 2, 4, 8, ...; then one for each check, though not in time with them; then one for each quarter more."""
    return step + max(1, min(step, math.ceil(0.97 * check_every)), step // 4)


@dataclass(eq=False)
class ParamGroup:
    """What has been read of one, now and then."""

    optimizer: "weakref.ref[Any]"
    index: int
    simulator: OptimizerSimulator  # from the first time that it was read
    declared: float  # the highest rate that it has had, or that its schedule names
    rate: float = 0.0
    step: int = 0
    is_rising: bool = False
    decay: float = 0.0  # the rate times the weight decay, summed over the steps

    @property
    def settings(self) -> dict[str, Any]:
        optimizer = self.optimizer()
        return optimizer.param_groups[self.index] if optimizer is not None else {"params": []}

    def read(self, step: int, *, may_wait: bool) -> None:
        settings = self.settings
        given = settings.get("lr")
        would_wait = torch.is_tensor(given) and not given.is_cpu
        if step == self.step or (would_wait and not may_wait):
            return
        before, self.rate = self.rate if self.step else math.inf, rate_of(settings)
        planned = max(self.declared, self.rate, rate_of(settings, "initial_lr"), rate_of(settings, "max_lr"))
        self.is_rising = before < self.rate > self.declared or (settings.get("lr") is not None and not planned)
        if isinstance(decay := settings.get("weight_decay"), int | float):
            self.decay += (step - self.step) * decay * (self.rate + (before if self.step else self.rate)) / 2
        self.declared, self.step = planned, step


class Groups:
    """The parameter groups of all optimizers, and the trend of the sum of their rates."""

    def __init__(self, inventory: Inventory) -> None:
        self.all: dict[tuple[int, int], ParamGroup] = {}
        self._inventory = inventory
        self._step = self._peak_step = 0
        self._first = self._last = self._peak = 0.0

    def read(self, optimizer: Any, step: int, *, may_wait: bool) -> list[ParamGroup]:
        found = []
        for index, settings in enumerate(optimizer.param_groups):
            if (group := self.all.get((id(optimizer), index))) is None and settings["params"]:
                simulator = OptimizerSimulator(optimizer, settings, settings["params"][0].device)
                first_rate = sum(self._inventory.optimizers.get(optimizer, [])[index : index + 1])
                group = self.all[id(optimizer), index] = ParamGroup(
                    weakref.ref(optimizer), index, simulator, first_rate
                )
            if group is not None:
                group.read(step, may_wait=may_wait)
                found.append(group)
        return found

    def note_trend(self, step: int) -> bool:
        """Returns whether the rate is higher than ever."""
        self._last = sum(group.rate for group in self.all.values())
        self._first, self._step = self._first if self._step else self._last, step
        if is_higher := self._last > self._peak * (1 + 1e-6):
            self._peak, self._peak_step = self._last, step
        return is_higher

    @property
    def has_peaked(self) -> bool:
        """False in a warm-up, and in a run that resumed in the tail of a decay."""
        has_fallen, declared = self._last < self._peak * (1 - 1e-6), sum(group.declared for group in self.all.values())
        if self._peak < declared / 2:  # as it stays where the schedule's factor is the whole rate
            return has_fallen and self._peak > self._first
        is_level = self._step - self._peak_step > max(2, self._peak_step // 8)
        return has_fallen or (is_level and self._peak >= 0.99 * declared)


@dataclass
class Judge:
    """One of the ways to lose updates."""

    groups: Groups
    simulations: Simulations
    cannot: Callable[[str], None]
