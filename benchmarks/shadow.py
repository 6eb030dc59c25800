"""What the float32 shadow costs in bf16-mixed: time, and peak memory at ten times the sequence length."""

import functools
import gc
import io
import os
import statistics
from contextlib import ExitStack, redirect_stderr

import torch
from accelerate import Accelerator
from torch.profiler import ProfilerActivity, profile

from precision_hooks import compare_to_float32, guard_accelerator

from .timing import Rows, interleave, ratio, timed

TOOLS = ("unguarded", "unguarded again", 'compare="off"', 'compare="light"', "compare_to_float32")


def run(device: str) -> Rows:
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
