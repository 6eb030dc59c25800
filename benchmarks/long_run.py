"""All that the guard adds to 10,000 steps of a small Llama, added up from its measured parts."""

import functools
import statistics
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from accelerate import Accelerator

from precision_hooks import guard_accelerator
from precision_hooks.observe.reasons import next_average_step, next_look

from .later import seconds_per_step, under_accelerate
from .timing import Rows, difference, interleave, timed

STEPS, CHECK_EVERY, WATCH_EVERY = 10_000, 100, 1000  # the defaults
# For each part: options that make it happen, the steps in which it then does, and how often.
PARTS: dict[str, tuple[dict[str, int], range, int]] = {
    "the first steps": ({}, range(1, 4), 1),
    "a later look": ({"watch_every": 2}, range(5, 9), 2),
    "a light check": ({"watch_every": 0, "check_every": 1}, range(5, 9), 4),
    "the three steps traced for averages": ({}, range(19, 23), 1),
}


def count(following: Callable[[int], int]) -> int:
    step = total = 0
    while (step := following(step)) <= STEPS:
        total += 1
    return total


def run(device: str) -> Rows:
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=4096, hidden_size=256, intermediate_size=688, num_hidden_layers=4, num_attention_heads=4
    )
    ids = torch.randint(4096, (2, 128), device=device)

    def measure(options: dict[str, Any] | None, steps: range) -> float:
        accelerator, model = Accelerator(cpu=device == "cpu", mixed_precision="bf16"), LlamaForCausalLM(config)
        with nullcontext() if options is None else guard_accelerator(accelerator, **options):
            model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))

            def train(batches: list[torch.Tensor]) -> None:
                for batch in batches:
                    optimizer.zero_grad()
                    accelerator.backward(model(input_ids=batch, labels=batch).loss)
                    optimizer.step()

            train([ids if step < 4 else ids[:, :8] for step in range(1, steps.start)])  # short ones, to save time
            return timed(lambda: train([ids] * len(steps)))

    how_often = {
        "the first steps": 1,
        "a later look": count(lambda step: next_look(step, WATCH_EVERY)),
        "a light check": STEPS // CHECK_EVERY,
        "the three steps traced for averages": count(lambda step: next_average_step(step, has_average=False)),
    }
    total = step_seconds = 0.0
    for part, (options, steps, times) in PARTS.items():
        variants = {"guard": options, "unguarded": None}
        seconds = interleave({name: functools.partial(measure, each, steps) for name, each in variants.items()}, 5)
        extra = max(0.0, difference(seconds["guard"], seconds["unguarded"])) / times
        step_seconds = statistics.median(seconds["unguarded"]) / len(steps)
        total += extra * how_often[part]
        yield f"{part}, {how_often[part]:,} in all", f"{extra * 1e3:+.0f} ms"
    tiny = seconds_per_step({name: functools.partial(under_accelerate, device, name) for name in ("guard", "none")})
    extra = difference(tiny["guard"], tiny["none"])
    yield f"any other step, {STEPS:,} in all", f"{extra * 1e6:+.0f} µs"
    yield f"{STEPS:,} steps of {step_seconds * 1e3:.0f} ms", f"{(total + extra * STEPS) / (step_seconds * STEPS):+.2%}"
