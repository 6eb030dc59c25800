"""The three watched steps of a small Llama, verdict included, beside torch's and transformers' own debug tools."""

import functools
import statistics
from contextlib import ExitStack

import torch
from accelerate import Accelerator

from precision_hooks import guard_accelerator

from .timing import Rows, interleave, ratio, timed


def run(device: str) -> Rows:
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.debug_utils import DebugUnderflowOverflow

    config = LlamaConfig(
        vocab_size=4096, hidden_size=256, intermediate_size=688, num_hidden_layers=4, num_attention_heads=4
    )
    ids = torch.randint(4096, (2, 128), device=device)

    def measure(tool: str) -> float:
        accelerator = Accelerator(cpu=device == "cpu", mixed_precision="bf16")
        model = LlamaForCausalLM(config).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()  # so that its state exists
        with ExitStack() as stack:
            if tool == "guard":
                stack.enter_context(guard_accelerator(accelerator))
            elif tool == "detect_anomaly":
                stack.enter_context(torch.autograd.detect_anomaly())
            elif tool == "DebugUnderflowOverflow":
                DebugUnderflowOverflow(model)
            model, optimizer = accelerator.prepare(model, optimizer)

            def steps() -> None:
                for _ in range(3):
                    optimizer.zero_grad()
                    accelerator.backward(model(input_ids=ids, labels=ids).loss)
                    optimizer.step()

            return timed(steps) / 3

    tools = ("unguarded", "unguarded again", "guard", "detect_anomaly", "DebugUnderflowOverflow")
    times = interleave({tool: functools.partial(measure, tool) for tool in tools}, rounds=15)
    size = LlamaForCausalLM(config).num_parameters()
    yield (
        f"unguarded ({size / 1e6:.1f}M parameters, bf16-mixed)",
        f"{statistics.median(times['unguarded']) * 1e3:.0f} ms",
    )
    for tool in tools[1:]:
        yield tool, f"{ratio(times[tool], times['unguarded']):.2f}x"
