"""Steps after the watch, on a model so small that only overhead shows. The light checks are included.

A machine's speed wanders by more than the guard costs, so the variants take turns every few steps. Each has its own
process, because the guard's optimizer hooks are global.
"""

import functools
import io
import itertools
import multiprocessing
import statistics
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, redirect_stderr
from importlib.util import find_spec
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import nn

from precision_hooks import guard_accelerator

from .timing import Rows, difference, interleave, now, settle_down

TURN, ROUND, ROUNDS = 10, 100, 60  # steps in a turn; steps in a round, which has one light check
TIMEOUT = 300


class Pacer:
    """Called before each step. It holds the run between its turns, and reports the seconds of each."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._steps, self._start = connection, itertools.count(), 0.0

    def __call__(self) -> None:
        if next(self._steps) % TURN == 0:
            self._connection.send(now() - self._start)
            self._connection.recv()
            self._start = now()


def tiny() -> nn.Module:
    return nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 1))


def under_accelerate(device: str, variant: str, pace: Pacer) -> None:
    from accelerate import Accelerator

    accelerator, model, x = Accelerator(cpu=device == "cpu"), tiny(), torch.randn(8, 16, device=device)
    with guard_accelerator(accelerator) if variant == "guard" else nullcontext():
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        while True:
            pace()
            optimizer.zero_grad()
            accelerator.backward(model(x).square().mean())
            optimizer.step()


def under_lightning(device: str, variant: str, pace: Pacer) -> None:
    import lightning

    from precision_hooks import PrecisionGuard

    class Task(lightning.LightningModule):
        def training_step(self, x: torch.Tensor, index: int) -> Any:
            pace()
            return self.model(x).square().mean()

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters())

    task = Task()
    task.model = tiny()
    callback = {"guard": PrecisionGuard, "a callback that does nothing": lightning.Callback}.get(variant)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    callbacks = [callback()] if callback else []
    trainer = lightning.Trainer(accelerator=device, devices=1, max_epochs=1, callbacks=callbacks, **quiet)
    trainer.fit(task, torch.utils.data.DataLoader(torch.randn(ROUND * (ROUNDS + 2), 8, 16), batch_size=None))


def serve(train: Callable[[Pacer], None], connection: Connection) -> None:
    settle_down()
    with redirect_stderr(io.StringIO()):
        train(Pacer(connection))


def answer(connection: Connection) -> float:
    if not connection.poll(TIMEOUT):
        raise TimeoutError(f"a benchmark process gave no answer in {TIMEOUT} seconds")
    return connection.recv()


def take_turn(connection: Connection) -> float:
    connection.send(None)
    return answer(connection)


def seconds_per_step(trainings: dict[str, Callable[[Pacer], None]]) -> dict[str, list[float]]:
    """For each variant, the mean of each round. The first round holds the watched steps, and is dropped."""
    context, turns = multiprocessing.get_context("forkserver"), {}
    with ExitStack() as stack:
        for name, train in trainings.items():
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(train, theirs))
            process.start()
            theirs.close()
            stack.callback(process.kill)
            answer(ours)
            turns[name] = functools.partial(take_turn, ours)
        size = ROUND // TURN
        times = interleave(turns, rounds=size * (ROUNDS + 1))
    starts = range(size, size * (ROUNDS + 1), size)
    return {name: [sum(seconds[at : at + size]) / ROUND for at in starts] for name, seconds in times.items()}


def run(device: str) -> Rows:
    frameworks = {"accelerate": under_accelerate, "lightning": under_lightning}
    multiprocessing.set_forkserver_preload([__name__, *frameworks])  # so that all variants lie alike in memory
    for framework in filter(find_spec, frameworks):
        variants = ["unguarded", "unguarded again", "guard"]
        variants += ["a callback that does nothing"] if framework == "lightning" else []
        times = seconds_per_step({name: functools.partial(frameworks[framework], device, name) for name in variants})
        base = times.pop("unguarded")
        yield f"{framework}: unguarded", f"{statistics.median(base) * 1e6:.0f} µs"
        for name, seconds in times.items():
            extra = difference(seconds, base)
            yield f"{framework}: {name}", f"{extra * 1e6:+.0f} µs ({1 + extra / statistics.median(base):.3f}x)"
