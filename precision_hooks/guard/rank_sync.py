"""Whether the ranks still act together, and their exchange of findings at a sync point."""

import os
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

import torch.distributed as dist

from ..compat.distributed import default_store
from ..errors import CannotCheck, PrecisionValueError
from ..facts import RankState, RankStates
from ..report import Finding
from .lifecycle import Lifecycle
from .merge import RankReport, merge
from .store import SyncPoints

TIMEOUT_VARIABLE = "PRECISION_HOOKS_TIMEOUT"


class Ranks(Enum):
    ALONE = auto()  # there is only one
    TOGETHER = auto()  # they share their findings, and stop together
    APART = auto()  # each only warns, since raising alone would hang the others


def timeout_seconds() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or "30"
    with suppress(ValueError):
        if 0 < float(text) < float("inf"):
            return float(text)
    raise PrecisionValueError(f"{TIMEOUT_VARIABLE} must be a number of seconds above 0, not {text!r:.60}")


class RankSync:
    def __init__(self, rank: int, world_size: int, lifecycle: Lifecycle) -> None:
        self._rank, self._world_size, self._lifecycle, self._timeout = rank, world_size, lifecycle, timeout_seconds()
        self._ranks = Ranks.ALONE if world_size == 1 else Ranks.TOGETHER
        self._points: SyncPoints | None = None

    @property
    def is_together(self) -> bool:
        return self._ranks is Ranks.TOGETHER and self._lifecycle.is_early

    @property
    def may_stop(self) -> bool:
        return self._ranks is not Ranks.APART and self._lifecycle.is_early

    def connect(self) -> SyncPoints:
        """Hold on to the store now: a script may destroy its process group before the guard closes."""
        if self._points is None:
            if not dist.is_available() or not dist.is_initialized() or dist.get_world_size() != self._world_size:
                raise CannotCheck("the ranks have no torch.distributed process group")
            self._points = SyncPoints(default_store(), self._rank, self._world_size, self._timeout)
        return self._points

    def exchange(
        self,
        mine: RankReport,
        state: RankState | None,
        judge: Callable[[RankStates], list[Finding]],
        stops: Callable[[Finding], bool],
    ) -> RankReport | None:
        """Everybody's news, the same on every rank; follow it with `release`. None if this rank is on its own."""
        if not self.is_together:
            return None
        try:
            agreed = merge(self.connect(), mine, state, judge, stops)
        except Exception as error:
            reason = str(error) if isinstance(error, CannotCheck) else f"the ranks' store failed: {error}"[:300]
            mine.not_checked.append(f"rank-mismatch: {reason}; from there on each rank only warns, by itself")
            agreed = None
        if agreed is None or agreed.leaving or agreed.stop:
            self._ranks = Ranks.APART
        return agreed

    def release(self, *, after_rank_zero: bool) -> None:
        self.connect().release(after_rank_zero=after_rank_zero)

    def withdraw(self, reason: str) -> None:
        """From here on this rank only warns, and nobody waits for it."""
        if self.is_together:
            with suppress(CannotCheck, AttributeError):  # then the others have no store to wait on either
                self.connect().call_off(f"rank {self._rank} {reason}")
            self._ranks = Ranks.APART

    def leave(self) -> None:
        """Withdraw, if there has been a sync point. A guard that only this rank has must not take another's number."""
        if self._points and self._points.count:
            self.withdraw("has ended its run")
        elif self.is_together:
            self._ranks = Ranks.APART
