"""Many optimizers, and many parameter groups: a whole run of five steps, from making the guard to closing it."""

import functools
from contextlib import nullcontext

import torch
from accelerate import Accelerator
from torch import nn

from precision_hooks import guard_accelerator

from .timing import Rows, interleave, ratio, timed


def one_optimizer_each(model: nn.Module) -> list[torch.optim.Optimizer]:
    return [torch.optim.AdamW([parameter]) for parameter in model.parameters()]


def one_group_each(model: nn.Module) -> list[torch.optim.Optimizer]:
    return [torch.optim.AdamW([{"params": [p], "name": name} for name, p in model.named_parameters()], lr=1e-5)]


def train(make, dtype: torch.dtype, tensors: int, guarded: bool) -> float:
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(tensors // 2))).to(dtype)
    accelerator, made, x = Accelerator(cpu=True), make(model), torch.randn(4, 8, dtype=dtype)

    def work() -> None:
        with guard_accelerator(accelerator) if guarded else nullcontext():
            prepared, optimizers = accelerator.prepare(model), [accelerator.prepare(optimizer) for optimizer in made]
            for _ in range(5):
                accelerator.backward(sum(layer(x).float().square().mean() for layer in prepared))
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()

    return timed(work)


def run(device: str) -> Rows:
    cases = {
        "optimizers, float32": (one_optimizer_each, torch.float32),
        "optimizers, bf16-true": (one_optimizer_each, torch.bfloat16),
        "named groups, bf16-true": (one_group_each, torch.bfloat16),
    }
    for name, case in cases.items():
        for tensors in (500, 2000):
            times = interleave({str(g): functools.partial(train, *case, tensors, g) for g in (False, True)}, rounds=3)
            yield f"{tensors:,} {name}", f"{ratio(times['True'], times['False']):.1f}x"
