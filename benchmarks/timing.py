"""Interleaved measurement: every variant runs once in each round, and is compared within its round."""

import contextlib
import gc
import io
import logging
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Mapping

import torch

Rows = Iterator[tuple[str, str]]


def settle_down() -> None:
    """One thread, and no chatter from the frameworks."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)


def interleave(variants: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each variant returns its own seconds. The order rotates, and a first round warms up."""
    names = list(variants)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            with contextlib.redirect_stderr(io.StringIO()):
                times[name].append(variants[name]())
    return {name: seconds[1:] for name, seconds in times.items()}


def ratio(times: list[float], base: list[float]) -> float:
    return statistics.median(one / other for one, other in zip(times, base, strict=True))


def difference(times: list[float], base: list[float]) -> float:
    return statistics.median(one - other for one, other in zip(times, base, strict=True))


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def timed(work: Callable[[], object]) -> float:
    gc.collect()
    start = now()
    work()
    return now() - start
