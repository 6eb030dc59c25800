"""The host's time for each op of a watched pass, beside that of torch's FlopCounterMode.

On a GPU this is what a watched pass costs. The Llama has 32 layers so narrow that its kernels take almost no time.
"""

import functools
import time
from contextlib import ExitStack

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from precision_hooks import guard_model

from .timing import Rows, difference, interleave


class Count(TorchDispatchMode):
    ops = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops += 1
        return func(*args, **(kwargs or {}))


def narrow_llama(device: str):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 32, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, use_cache=False, **sizes)).to(device)
    ids = torch.randint(64, (1, 8), device=device)

    def forward() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            return model(input_ids=ids, labels=ids).loss

    return model, forward


def run(device: str) -> Rows:
    model, forward = narrow_llama(device)
    optimizer = torch.optim.SGD(model.parameters(), 0)

    def measure(tool: str) -> float:
        with ExitStack() as stack:
            if tool == "FlopCounterMode":
                stack.enter_context(FlopCounterMode(display=False))
            elif tool.startswith("guard"):
                stack.enter_context(guard_model(model, optimizer, compare="light" if tool == "guard" else "off"))
            start = time.thread_time()
            loss = forward()
            seconds = time.thread_time() - start
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return seconds

    with Count() as count:
        forward()
    tools = ("unguarded", "FlopCounterMode", "guard", "guard, without the shadow")
    times = interleave({tool: functools.partial(measure, tool) for tool in tools}, rounds=7)
    added = {tool: difference(times[tool], times["unguarded"]) / count.ops for tool in tools[1:]}
    yield f"FlopCounterMode, for each of {count.ops:,} forward ops", f"{added['FlopCounterMode'] * 1e6:.0f} µs"
    for tool in tools[2:]:
        yield tool, f"{added[tool] * 1e6:.0f} µs, {added[tool] / added['FlopCounterMode']:.1f}x"
