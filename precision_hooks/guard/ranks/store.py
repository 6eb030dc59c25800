"""Sync points between ranks: through the process group's key-value store, never through a collective.

A collective that one rank skips would pair up with the user's next one. A sync point is numbered, has a timeout,
and ends in one outcome that every rank reads, however late it comes.
"""

import hashlib
import json
import os
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from ...errors import CannotCheck

Payloads = list[tuple[list[int], Any]]  # each different payload, with the ranks that sent it
_CALLED_OFF, _MISSED = b"!", b"?"
_SHORT_WAIT = 5.0  # seconds, for ranks that were late before and that a collective has brought together since


class Missed(CannotCheck):
    """Some rank did not come in time. It may still come to the next sync point."""

    is_news = False  # on the one rank that should say so


class SyncPoints:
    """The n-th run of one rank pairs with the n-th of the others, less those that not all ranks took part in.

    Runs that begin at different kinds of place, as `series` tells, are counted apart.
    """

    def __init__(self, store: Any, rank: int, world_size: int, timeout: float) -> None:
        self.rank, self.world_size = rank, world_size
        self.series = "steps"
        self.count = 0
        self._store, self._timeout = store, timeout
        self._run = 0
        self._all_came = False
        self._missed: tuple[Any, str] | None = None  # the latest meeting that was missed: its store and its key

    def exchange(
        self, digest_of: object, payload: Callable[[], Any], has_news: bool, merge: Callable[[Payloads], Any]
    ) -> Any:
        """Returns None if all ranks have the same digest and none has news; else what `merge` makes of their payloads.

        Only the last rank to arrive reads the payloads, so the traffic grows with the ranks, not with their square.
        Raises `CannotCheck`, on every rank, if the sync point is missed or called off. Follow it with `release`.
        """
        store = self._next_point()
        digest = _digest(_pack(digest_of))
        if store.compare_set("digest", "", digest).decode() != digest or has_news:
            store.set("news", "1")
        if self._gather(store, "verdict", lambda: b"talk" if store.check(["news"]) else b"quiet") == b"quiet":
            return None
        packed = _pack(payload())
        if store.add(f"sent/{_digest(packed)}", 1) == 1:
            store.set(f"payload/{_digest(packed)}", packed)
        store.append("senders", f"{self.rank}:{_digest(packed)} ")
        return _unpack(self._gather(store, "merged", lambda: _pack(merge(_read_payloads(store)))))

    def release(self, *, after_rank_zero: bool) -> None:
        """Rank 0 may hold the store, so it leaves last. If the run stops, the others let it speak first."""
        store = self._point(self.count)
        with suppress(RuntimeError):  # a rank has gone; the sync point itself is over
            if self.rank == 0:
                store.set("told", "1")
                self._wait(lambda: store.add("left", 0) >= self.world_size - 1, self._timeout)
            else:
                self._wait(lambda: not after_rank_zero or store.check(["told"]), self._timeout)
                store.add("left", 1)

    def call_off(self, reason: str) -> None:
        """This rank will not come to the next sync point, so nobody needs to wait for it."""
        with suppress(RuntimeError):
            self._next_point().compare_set("verdict", "", _CALLED_OFF + reason.encode())

    def end_run(self) -> None:
        """If some rank has not joined this run by now, its next run must not take this one's number."""
        with suppress(RuntimeError):
            if self._run and not self._all_came:
                self._drop_unless_joined(self._run)

    def _next_point(self) -> Any:
        while not self._run or (not self._all_came and self._store.check([self._key(self._run, "dropped")])):
            self._run = self._store.add(self._key("runs", self.rank), 1)
            self._store.add(self._key(self._run, "joined"), 1)
            self._drop_unless_joined(self._run - 1)  # its guard may never have been closed
        self.count += 1
        return self._point(self.count)

    def _drop_unless_joined(self, run: int) -> None:
        if self._store.add(self._key(run, "joined"), 0) < self.world_size:
            self._store.set(self._key(run, "dropped"), "1")

    def _key(self, *parts: object) -> str:
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return "/".join(map(str, ("precision_hooks", restart, self.series, *parts)))

    def _point(self, number: int) -> Any:
        return dist.PrefixStore(self._key(self._run, number), self._store)  # type: ignore[attr-defined]

    def _gather(self, store: Any, key: str, conclude: Callable[[], bytes]) -> bytes:
        """The last to arrive writes the outcome, or the first to run out of time does. The first write stands."""
        patience = self._patience()
        if store.add(f"{key}/arrived", 1) == self.world_size:
            try:
                outcome = conclude()
            except Exception as error:
                outcome = _CALLED_OFF + f"rank {self.rank} could not merge the findings: {error!r}".encode()
            store.compare_set(key, "", outcome)
        elif not self._wait(lambda: store.check([key]), patience):
            came = store.add(f"{key}/arrived", 0)
            waited = patience or self._timeout  # with none, it was spent on an earlier point
            reason = f"only {came:,} of {self.world_size:,} ranks came to a sync point within {waited:g} s"
            is_last_wait = self._missed is not None and patience > 0
            store.compare_set(key, "", (_CALLED_OFF if is_last_wait else _MISSED) + reason.encode())
        outcome = bytes(store.get(key))
        if outcome.startswith(_MISSED):
            missed = Missed(outcome[1:].decode())
            missed.is_news = self._missed is None and store.add(f"{key}/told", 1) == 1
            self._missed = store, key
            raise missed
        if outcome.startswith(_CALLED_OFF):
            raise CannotCheck(outcome[1:].decode())
        self._all_came = True
        return outcome

    def _patience(self) -> float:
        """The timeout is spent once. A rank that has not even come to the point that it missed is not waited for."""
        if self._missed is None:
            return self._timeout
        store, key = self._missed
        have_all_come = store.add(f"{key}/arrived", 0) >= self.world_size
        return min(self._timeout, _SHORT_WAIT) if have_all_come else 0.0

    def _wait(self, ready: Callable[[], bool], patience: float) -> bool:
        """Polls. The store's own `wait` would hold its lock against other threads, and ignore Ctrl-C."""
        start = time.monotonic()
        while not ready():
            if (waited := time.monotonic() - start) >= patience:
                return False
            time.sleep(min(0.5, 0.001 + self.world_size / 20_000 + waited / 4))
        return True


def _read_payloads(store: Any) -> Payloads:
    senders: dict[str, list[int]] = {}
    for rank, digest in sorted(
        (int(r), d) for r, d in (item.split(":") for item in store.get("senders").decode().split())
    ):
        senders.setdefault(digest, []).append(rank)
    return [(ranks, _unpack(store.get(f"payload/{digest}"))) for digest, ranks in senders.items()]


def _pack(value: object) -> bytes:
    return zlib.compress(json.dumps(value).encode(), 1)


def _unpack(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()
