"""Evaluation passes after the watched ones, on a model so small that only overhead shows."""

import copy
import statistics

import torch

from precision_hooks import guard_model

from .later import tiny
from .timing import Rows, difference, interleave, timed

PASSES = 500


def run(device: str) -> Rows:
    model, x = tiny().to(device), torch.randn(8, 16, device=device)
    guarded = copy.deepcopy(model)

    @torch.no_grad()
    def seconds(net: torch.nn.Module) -> float:
        return timed(lambda: [net(x) for _ in range(PASSES)]) / PASSES

    with guard_model(guarded):
        times = interleave({"guard": lambda: seconds(guarded), "unguarded": lambda: seconds(model)}, rounds=20)
    yield "unguarded", f"{statistics.median(times['unguarded']) * 1e6:.0f} µs"
    yield "guard", f"{difference(times['guard'], times['unguarded']) * 1e6:+.0f} µs"
