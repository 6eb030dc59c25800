"""Sync points with many ranks, as threads on one real store. Real processes are in integration_tests."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from precision_hooks import Finding
from precision_hooks.errors import CannotCheck
from precision_hooks.facts import RankState
from precision_hooks.guard.ranks.merge import RankReport, merge
from precision_hooks.guard.ranks.store import SyncPoints
from precision_hooks.guard.ranks.sync import timeout_seconds


class Metered:
    """Counts the bytes that a rank writes."""

    def __init__(self, store, written):
        self.store, self.written = store, written

    def __getattr__(self, name):
        def call(*args):
            self.written.append(sum(len(arg) for arg in args[1:] if isinstance(arg, str | bytes)))
            return getattr(self.store, name)(*args)

        return call


def sync(world, news=lambda rank: RankReport(), tensors=10, absent=(), timeout=60):
    store, written = dist.HashStore(), []
    state = RankState({}, {"Net": {f"layer{n}": (str(n**3), "float32") for n in range(tensors)}})

    def attend(rank):
        ranks = SyncPoints(store, rank, world, timeout)
        ranks._point = lambda number: Metered(SyncPoints._point(ranks, number), written)
        try:
            return merge(ranks, news(rank), state, lambda states: [], lambda found: found.severity == "error")
        except CannotCheck as reason:
            return str(reason)

    with ThreadPoolExecutor(world) as pool:
        return list(pool.map(attend, set(range(world)) - set(absent))), sum(written)


def test_healthy_ranks_send_a_digest_whatever_the_model():
    (small, small_bytes), (_, large_bytes) = sync(32), sync(32, tensors=5000)
    assert small == [RankReport()] * 32 and small_bytes == large_bytes < 32 * 40


def test_equal_payloads_are_sent_once_and_findings_merge():
    def news(rank):
        return RankReport([Finding("non-finite", "error", "bad", "fix", names=(f"block{rank % 2}",))] * (rank > 27))

    (results, few), (_, many) = sync(32, news, tensors=2000), sync(64, news, tensors=2000)
    assert all(result == results[0] for result in results) and results[0].stop and many < 1.2 * few
    assert [(f.names, f.ranks) for f in results[0].findings] == [(("block0", "block1"), (28, 29, 30, 31))]


def test_an_absent_rank_gives_everybody_the_same_reason():
    results, _ = sync(4, absent=[2], timeout=1)
    assert results == ["only 3 of 4 ranks came to a sync point within 1 s"] * 3


@pytest.mark.parametrize("value", ["soon", "0", "inf"])
def test_a_bad_timeout(value, monkeypatch):
    monkeypatch.setenv("PRECISION_HOOKS_TIMEOUT", value)
    with pytest.raises(ValueError, match="PRECISION_HOOKS_TIMEOUT must be a number"):
        timeout_seconds()
