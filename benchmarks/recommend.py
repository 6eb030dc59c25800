"""Shares and a recommendation, in float32 forward passes of a small Llama; and their peak memory.

A recommendation with gradients, or for fp8, is held against the plain one.
"""

import functools
import statistics
from importlib.util import find_spec

import torch

from precision_hooks import compare_to_float32, recommend_precision, supported_precisions

from .shadow import peak_bytes
from .timing import Rows, interleave, ratio, timed


def run(device: str) -> Rows:
    for layers in (4, 8):
        yield from measure(device, layers)


def measure(device: str, layers: int) -> Rows:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_hidden_layers": layers, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=4096, use_cache=False, **sizes)).to(device)
    ids = torch.randint(4096, (2, 128), device=device)

    @torch.no_grad()
    def forward() -> None:
        model(ids)

    def shares() -> None:
        with compare_to_float32(model), torch.autocast(device, torch.bfloat16):
            forward()

    def step() -> None:
        model(ids, labels=ids).loss.backward()
        torch.optim.AdamW(model.parameters()).step()
        model.zero_grad()

    def loss() -> torch.Tensor:
        return model(ids, labels=ids).loss

    tools = {"forward": forward, "shares": shares, "recommendation": lambda: recommend_precision(model, forward)}
    # No 16-bit plan without float32 modules is within this, so both precisions are searched.
    kinds = {"with gradients": lambda: recommend_precision(model, loss, gradient_tolerance=0.0005)}
    if find_spec("torchao") and "fp8" in supported_precisions(device):
        kinds["for fp8"] = lambda: recommend_precision(model, forward, precisions=["fp8"])
    times = interleave({name: functools.partial(timed, tool) for name, tool in (tools | kinds).items()}, rounds=3)
    yield f"{layers} layers: a float32 forward pass", f"{statistics.median(times['forward']) * 1e3:.0f} ms"
    base = peak_bytes(step, device)
    for name in ("shares", "recommendation"):
        memory = f"{peak_bytes(tools[name], device) / base:.2f} of the memory of a float32 step of AdamW"
        yield f"  {name}", f"{ratio(times[name], times['forward']):.1f}x, and {memory}"
    for name in kinds:
        yield (
            f"  a recommendation {name}",
            f"{ratio(times[name], times['recommendation']):.2f}x the time of one without",
        )
