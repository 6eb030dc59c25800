"""Which steps of a run are sampled, and how its learning rate has gone so far."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from ..model.inventory import rate_of


def next_sampled_step(step: int, check_every: int) -> int:
    """Steps 1, 2, 4, 8, ...; then one for each check, though not in time with them; then one for each quarter more."""
    return step + max(1, min(step, math.ceil(0.97 * check_every)), step // 4)


def is_rate_on_host(group: dict[str, Any]) -> bool:
    """Whether it can be read without waiting for the device."""
    return not isinstance(group.get("lr"), torch.Tensor) or group["lr"].is_cpu


class RateTrend:
    """The sum of all groups' rates, read now and then."""

    def __init__(self) -> None:
        self._step = self._peak_step = 0
        self._first = self._last = self._peak = self._declared = 0.0

    def read(self, optimizers: Iterable[Any], step: int, *, may_wait: bool) -> bool:
        """Returns whether the rate is higher than ever."""
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        if not (may_wait or all(map(is_rate_on_host, groups))):
            return False
        self._last = sum(map(rate_of, groups))
        self._declared = sum(max(rate_of(group, key) for key in ("lr", "initial_lr", "max_lr")) for group in groups)
        self._first, self._step = self._first if self._step else self._last, step
        if is_higher := self._last > self._peak * (1 + 1e-6):
            self._peak, self._peak_step = self._last, step
        return is_higher

    @property
    def has_peaked(self) -> bool:
        """False in a warm-up, and in a run that resumed in the tail of a decay."""
        has_fallen = self._last < self._peak * (1 - 1e-6)
        if self._peak < self._declared / 2:  # as it stays where the schedule's factor is the whole rate
            return has_fallen and self._peak > self._first
        is_level = self._step - self._peak_step > max(2, self._peak_step // 8)
        return has_fallen or (is_level and self._peak >= 0.99 * self._declared)
