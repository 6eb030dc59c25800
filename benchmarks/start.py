"""The checks before step 1, on 10,000 and 100,000 tensors. Linear is ten times the cost for ten times the tensors."""

import functools
import io
import statistics
import tracemalloc
from contextlib import redirect_stderr, suppress

import torch
from accelerate import Accelerator
from torch import nn

from precision_hooks import PrecisionError, guard_accelerator

from .timing import Rows, interleave, ratio, timed
from .validate import blocks


def check(model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
    """The guard takes over what is prepared already, so that none of Accelerate's own work is timed."""
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    accelerator._models, accelerator._optimizers = [model], [optimizer]

    def work() -> None:
        with suppress(PrecisionError):
            guard_accelerator(accelerator).abandon()

    return timed(work)


def peak_bytes(model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
    tracemalloc.start()
    check(model, optimizer)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def run(device: str) -> Rows:
    models = {"small": blocks(10_000), "large": blocks(100_000)}
    for case, dtype in (("all right", torch.float32), ("all wrong", torch.bfloat16)):
        pairs = {name: (model.to(dtype), torch.optim.SGD(model.parameters())) for name, model in models.items()}
        variants = {name: functools.partial(check, *pair) for name, pair in pairs.items()}
        times = interleave({**variants, "again": variants["small"]}, rounds=3)
        with redirect_stderr(io.StringIO()):
            peaks = {name: [peak_bytes(*pair)] for name, pair in pairs.items()}
        yield f"{case}: 10,000 tensors", f"{statistics.median(times['small']):.2f} s, {peaks['small'][0] / 1e6:.1f} MB"
        yield f"{case}: 10,000 tensors again", f"{ratio(times['again'], times['small']):.2f}x the time"
        growth = ratio(times["large"], times["small"]), ratio(peaks["large"], peaks["small"])
        yield f"{case}: 100,000 tensors", "{:.1f}x the time, {:.1f}x the memory".format(*growth)
