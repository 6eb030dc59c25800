"""What the float32 shadow costs in bf16-mixed: time and peak memory, for a small model and at real size."""

import functools
import gc
import io
import os
import statistics
import time
from contextlib import ExitStack, redirect_stderr

import torch
from accelerate import Accelerator
from torch import nn
from torch.profiler import ProfilerActivity, profile

from precision_hooks import compare_to_float32, guard_accelerator, guard_model

from .timing import Rows, interleave, now, ratio, timed

TOOLS = ("unguarded", "unguarded again", 'compare="off"', 'compare="light"', "compare_to_float32")


def run(device: str) -> Rows:
    yield from small_model(device)
    yield from real_size(device)


def small_model(device: str) -> Rows:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=4096, **sizes)

    def measure(tool: str, tokens: int = 128, gauge=timed, steps: int = 3) -> float:
        accelerator = Accelerator(cpu=device == "cpu", mixed_precision="bf16")
        model, ids = LlamaForCausalLM(config).to(device), torch.randint(4096, (2, tokens), device=device)
        optimizer = torch.optim.AdamW(model.parameters())
        model(input_ids=ids[:, :8], labels=ids[:, :8]).loss.backward()
        optimizer.step()  # so that its state exists
        with ExitStack() as stack:
            if tool.startswith("compare="):
                stack.enter_context(guard_accelerator(accelerator, compare=tool.split('"')[1]))
            model, optimizer = accelerator.prepare(model, optimizer)

            def train() -> None:
                for _ in range(steps):
                    optimizer.zero_grad()
                    with compare_to_float32(model) if tool == "compare_to_float32" else ExitStack():
                        accelerator.backward(model(input_ids=ids, labels=ids).loss)
                    optimizer.step()

            return gauge(train)

    for tokens in (128, 1280):
        variants = {tool: functools.partial(measure, tool, tokens) for tool in TOOLS}
        times = interleave(variants, rounds=9 if tokens == 128 else 5)
        yield (
            f"three steps on 2 x {tokens:,} tokens, unguarded",
            f"{statistics.median(times['unguarded']) * 1e3:.0f} ms",
        )
        for tool in TOOLS[1:]:
            yield f"  {tool}", f"{ratio(times[tool], times['unguarded']):.2f}x"
        gauge = functools.partial(peak_bytes, device=device)
        with redirect_stderr(io.StringIO()):
            base, light, full = (measure(TOOLS[at], tokens, gauge, steps=1) / 2**20 for at in (0, 3, 4))
        yield "  peak memory of a step, unguarded", f"{base:.0f} MB"
        yield "  peak memory, light and full", f"{light - base:.0f} MB more, and {full - base:.0f} MB more"


def real_size(device: str) -> Rows:
    """The step that a default guard shadows, once: on a CPU each takes up to a minute."""
    for name, make in REAL_MODELS.items():
        (base_time, base_peak), (seconds, peak) = (one_step(make, device, guarded=flag) for flag in (False, True))
        yield f"{name}, unguarded", f"{base_time:.1f} s, {base_peak / 2**20:,.0f} MB"
        yield "  the shadowed step", f"{seconds / base_time:.2f}x, {(peak - base_peak) / 2**20:.0f} MB more"


def one_step(make, device: str, *, guarded: bool) -> tuple[float, float]:
    """Its seconds and its peak bytes. On a CPU the seconds are this process's own, and include the profiler's."""
    torch.manual_seed(0)
    with torch.device(device):
        model, loss = make()
    optimizer, seconds = torch.optim.SGD(model.parameters(), 1e-4), []
    clock = time.process_time if device == "cpu" else now

    def step() -> None:
        start = clock()
        with torch.autocast(device, torch.bfloat16):
            value = loss()
        value.backward()
        optimizer.step()
        seconds.append(clock() - start)

    with redirect_stderr(io.StringIO()), guard_model(model, optimizer, watch_steps=1) if guarded else ExitStack():
        peak = peak_bytes(step, device)
    return seconds[0], peak


def language_model(tokens: int, **sizes):
    from transformers import LlamaConfig, LlamaForCausalLM

    model, ids = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes)), torch.randint(1024, (1, tokens))
    return model, lambda: model(input_ids=ids, labels=ids).loss


def image_model():
    block = nn.Conv2d(3, 32, 3, padding=1), nn.GroupNorm(8, 32), nn.SiLU(), nn.Conv2d(32, 32, 3, 2, 1), nn.SiLU()
    model = nn.Sequential(*block, nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(32, 3, 3, padding=1))
    image = torch.rand(1, 3, 1024, 1024)
    return model, lambda: nn.functional.mse_loss(model(image), image)


WIDE = {"hidden_size": 4096, "intermediate_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8}
NARROW = {"hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 4}
REAL_MODELS = {
    "a layer of width 4,096 on 4,096 tokens": functools.partial(language_model, 4096, vocab_size=1024, **WIDE),
    "151,936 words on 1,024 tokens": functools.partial(language_model, 1024, vocab_size=151_936, **NARROW),
    "convolutions on 1,024 by 1,024 pixels": image_model,
}


def peak_bytes(work, device: str) -> float:
    """Of the tensors that the work allocates."""
    gc.collect()  # or an earlier run's garbage would count against the peak
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs each start and stop
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    changes = sorted((e.start_ns(), e.nbytes()) for e in profiler.profiler.kineto_results.events() if e.nbytes())
    return torch.tensor([size for _, size in changes]).cumsum(0).max().item()
