"""Whether the ranks still act together, and their exchange of findings at a sync point."""

import os
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

import torch.distributed as dist

from ...compat.distributed import default_store
from ...errors import CannotCheck, PrecisionValueError
from ...facts import RankState, RankStates
from ...report import Finding
from ..console import say
from ..lifecycle import Lifecycle
from .merge import RankReport, merge
from .store import Missed, SyncPoints

TIMEOUT_VARIABLE = "PRECISION_HOOKS_TIMEOUT"
_MOST_MISSES = 5  # in a row. By then collectives have aligned every rank that has a guard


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
        self._state: RankState | None = None  # not yet compared
        self._misses = 0
        self._withdrawn = ""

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

    def begin_at_wrapping(self) -> None:
        """One rank alone cannot wrap a model, so such a run never pairs with one that a rank does by itself."""
        if self._ranks is not Ranks.ALONE and not (self._points and self._points.count):
            with suppress(CannotCheck, AttributeError):  # `exchange` will say so
                self.connect().series = "wrapping"
                if self._withdrawn:
                    self.connect().call_off(self._withdrawn)

    def exchange(
        self,
        mine: RankReport,
        state: RankState | None,
        judge: Callable[[RankStates], list[Finding]],
        stops: Callable[[Finding], bool],
        *,
        final: bool,
    ) -> RankReport | None:
        """Everybody's news, the same on every rank; follow it with `release`.

        None if there was no exchange. If the ranks are then still together, the news must wait for the next one.
        """
        if not self.is_together:
            return None
        self._state = state or self._state
        try:
            agreed = merge(self.connect(), mine, self._state, judge, stops)
        except Exception as error:
            self._misses += 1
            if isinstance(error, Missed) and error.is_news:
                say(f"precision_hooks: rank {self._rank}: {error}; the run goes on, and does not wait for the rest")
            if final or self._misses >= _MOST_MISSES or not isinstance(error, Missed):
                reason = str(error) if isinstance(error, CannotCheck) else f"the ranks' store failed: {error}"[:300]
                mine.not_checked.append(f"rank-mismatch: {reason}; from there on each rank only warns, by itself")
                self._part()
            return None
        self._state, self._misses = None, 0
        if agreed.leaving or agreed.stop:
            self._part()
        return agreed

    def release(self, *, after_rank_zero: bool) -> None:
        self.connect().release(after_rank_zero=after_rank_zero)

    def withdraw(self, reason: str) -> None:
        """From here on this rank only warns, and nobody waits for it."""
        if self.is_together:
            self._withdrawn = f"rank {self._rank} {reason}"
            if self._points and self._points.count:
                self._points.call_off(self._withdrawn)
            self._part()

    def leave(self) -> None:
        self.withdraw("has ended its run")
        self._withdrawn = ""

    def _part(self) -> None:
        self._ranks = Ranks.APART
        if self._points:
            self._points.end_run()
