"""How the ranks of a command end. A launcher kills all of them as soon as one exits with an error."""

import torch.distributed as dist

from ..compat.distributed import default_store
from ..errors import CannotCheck
from ..guard.console import say
from ..guard.ranks.store import Payloads, SyncPoints
from ..guard.ranks.sync import timeout_seconds


class LastMeeting:
    """The ranks wait for rank 0's result, and it tells of a failure that only another rank has."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._points: SyncPoints | None = None

    def connect(self) -> None:
        """Call it before the script ends, which may destroy its process group on the way out."""
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self._points = SyncPoints(default_store(), self._rank, dist.get_world_size(), timeout_seconds())
            self._points.series = "command"

    def leave(self, failure: str) -> None:
        """Rank 0 has told its own `failure` by now. It is empty on a rank that passed."""
        if self._points is not None:
            try:
                first = self._points.exchange(None, lambda: failure, bool(failure), _first_failure)
            except (CannotCheck, RuntimeError):
                pass  # a rank is late or gone, so each speaks for itself
            else:
                if first and self._rank == 0:
                    _tell(*first)
                self._points.release(after_rank_zero=True)
                return
        if failure:
            _tell(self._rank, failure)


def _first_failure(payloads: Payloads) -> tuple[int, str]:
    return min((min(ranks), failure) for ranks, failure in payloads if failure)


def _tell(rank: int, failure: str) -> None:
    if rank != 0:
        say(f"precision_hooks: failed on rank {rank}: {failure}")
