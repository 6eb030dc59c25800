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


class Missed(CannotCheck):
    """Some rank did not come in time. It may still come to the next sync point."""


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
                self._wait(lambda: store.add("left", 0) >= self.world_size - 1)
            else:
                self._wait(lambda: not after_rank_zero or store.check(["told"]))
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
        if store.add(f"{key}/arrived", 1) == self.world_size:
            try:
                outcome = conclude()
            except Exception as error:
                outcome = _CALLED_OFF + f"rank {self.rank} could not merge the findings: {error!r}".encode()
            store.compare_set(key, "", outcome)
        elif not self._wait(lambda: store.check([key])):
            came = store.add(f"{key}/arrived", 0)
            reason = f"only {came:,} of {self.world_size:,} ranks came to a sync point within {self._timeout:g} s"
            store.compare_set(key, "", _MISSED + reason.encode())
        if (outcome := bytes(store.get(key))).startswith((_CALLED_OFF, _MISSED)):
            raise (Missed if outcome.startswith(_MISSED) else CannotCheck)(outcome[1:].decode())
        self._all_came = True
        return outcome

    def _wait(self, ready: Callable[[], bool]) -> bool:
        """Polls. The store's own `wait` would hold its lock against other threads, and ignore Ctrl-C."""
        start = time.monotonic()
        while not ready():
            if (waited := time.monotonic() - start) > self._timeout:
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
