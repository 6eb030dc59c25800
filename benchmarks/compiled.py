"""A small compiled Llama: the time to its fourth step, later steps, and a watched step's memory."""

import functools
import io
import statistics
from contextlib import ExitStack, redirect_stderr

import torch

from precision_hooks import guard_model

from .shadow import peak_bytes
from .timing import Rows, interleave, ratio, timed


def run(device: str) -> Rows:
    from torch._inductor.utils import fresh_cache
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=4096, use_cache=False, **sizes)

    def measure(guarded: bool, *, is_whole: bool = False, before: int = 0, tokens: int = 128, gauge=timed) -> float:
        torch.compiler.reset()
        model, ids = LlamaForCausalLM(config).to(device), torch.randint(4096, (2, tokens), device=device)
        optimizer = torch.optim.AdamW(model.parameters())
        for part in [model] if is_whole else model.model.layers:
            part.compile()

        def train(steps: int) -> None:
            for _ in range(steps):
                with torch.autocast(device, torch.bfloat16):
                    loss = model(input_ids=ids, labels=ids).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

        with ExitStack() as stack:
            if guarded:
                stack.enter_context(guard_model(model, optimizer))
            train(before)
            return gauge(lambda: train(4 if gauge is timed else 1))

    def from_scratch(guarded: bool) -> float:
        with fresh_cache():
            return measure(guarded)

    for row, variant in (
        ("to the fourth step", from_scratch),
        ("to the fourth step, with Inductor's cache warm", measure),
        ("four later steps", functools.partial(measure, before=4)),
    ):
        times = interleave({name: functools.partial(variant, name == "guard") for name in ("none", "guard")}, 3)
        yield f"{row}, unguarded", f"{statistics.median(times['none']):.2f} s"
        yield "  guard", f"{ratio(times['guard'], times['none']):.2f}x"
    for is_whole in (False, True):
        settings = {"is_whole": is_whole, "tokens": 1280, "gauge": functools.partial(peak_bytes, device=device)}
        with redirect_stderr(io.StringIO()):
            base, guarded = (measure(guarded, before=1, **settings) / 2**20 for guarded in (False, True))
        yield f"peak memory of step 2, compiled {'whole' if is_whole else 'by block'}", f"{base:.0f} MB"
        yield "  guard", f"{guarded - base:.0f} MB more"
