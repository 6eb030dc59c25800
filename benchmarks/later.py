"""Steps after the watch, on a model so small that only overhead shows. The light checks are included."""

import functools
import statistics
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from precision_hooks import guard_accelerator

from .timing import Rows, difference, interleave, now

SKIPPED, TIMED = 20, 200


def tiny() -> nn.Module:
    return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 1))


def under_accelerate(device: str, guarded: bool) -> float:
    from accelerate import Accelerator

    accelerator, model, x = Accelerator(cpu=device == "cpu"), tiny(), torch.randn(8, 16, device=device)
    with guard_accelerator(accelerator) if guarded else nullcontext():
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        for step in range(SKIPPED + TIMED):
            if step == SKIPPED:
                start = now()
            optimizer.zero_grad()
            accelerator.backward(model(x).square().mean())
            optimizer.step()
        return (now() - start) / TIMED


def under_lightning(device: str, guarded: bool | None) -> float:
    import lightning

    from precision_hooks import PrecisionGuard

    marks = []

    class Task(lightning.LightningModule):
        def training_step(self, x: torch.Tensor, index: int) -> Any:
            if index in (SKIPPED, SKIPPED + TIMED):
                marks.append(now())
            return self.model(x).square().mean()

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

    task = Task()
    task.model = tiny()
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    callbacks = {False: [], None: [lightning.Callback()], True: [PrecisionGuard()]}[guarded]
    trainer = lightning.Trainer(accelerator=device, devices=1, max_epochs=1, callbacks=callbacks, **quiet)
    trainer.fit(task, torch.utils.data.DataLoader(torch.randn(SKIPPED + TIMED + 1, 8, 16), batch_size=None))
    return (marks[1] - marks[0]) / TIMED


def run(device: str) -> Rows:
    for framework, measure in (("accelerate", under_accelerate), ("lightning", under_lightning)):
        if find_spec(framework):
            variants = {"unguarded": False, "unguarded again": False, "guard": True}
            variants |= {"a callback that does nothing": None} if framework == "lightning" else {}
            times = interleave(
                {name: functools.partial(measure, device, on) for name, on in variants.items()}, rounds=25
            )
            base = times.pop("unguarded")
            yield f"{framework}: unguarded", f"{statistics.median(base) * 1e6:.0f} µs"
            for name, seconds in times.items():
                extra = difference(seconds, base)
                yield f"{framework}: {name}", f"{extra * 1e6:+.0f} µs ({1 + extra / statistics.median(base):.2f}x)"
