"""Comparing two implementations of a small Llama, in float32 forward and backward passes; and the peak memory."""

import copy
import functools
import statistics

import torch

from precision_hooks import compare_implementations

from .shadow import peak_bytes
from .timing import Rows, interleave, ratio, timed


def run(device: str) -> Rows:
    for width, layers in ((1024, 2), (512, 4), (512, 12)):
        yield from measure(device, width, layers)


def measure(device: str, width: int, layers: int) -> Rows:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {
        "hidden_size": width,
        "intermediate_size": width * 43 // 16,
        "num_hidden_layers": layers,
        "num_attention_heads": 8,
    }
    exact = LlamaForCausalLM(LlamaConfig(vocab_size=4096, use_cache=False, **sizes)).to(device)
    ids = torch.randint(4096, (2, 256), device=device)
    reference, sound, faulty = (copy.deepcopy(exact).bfloat16() for _ in range(3))
    sound.set_attn_implementation("eager")
    faulty.model.layers[0].input_layernorm.variance_epsilon = 1e-5

    def step() -> None:
        exact(ids, labels=ids).loss.backward()
        exact.zero_grad()

    def compare(candidate: torch.nn.Module, is_different: bool) -> None:
        assert (compare_implementations(reference, candidate, (ids,)).verdict == "different") == is_different

    tools = {
        "step": step,
        "a sound pair": functools.partial(compare, sound, False),
        "a pair with a bug": functools.partial(compare, faulty, True),
    }
    times = interleave({name: functools.partial(timed, tool) for name, tool in tools.items()}, rounds=2)
    yield (
        f"{layers} layers of width {width}: a float32 pass, both ways",
        f"{statistics.median(times['step']) * 1e3:.0f} ms",
    )
    base = peak_bytes(step, device) + sum(each.nbytes for each in exact.parameters())
    for name in ("a sound pair", "a pair with a bug"):
        memory = f"{peak_bytes(tools[name], device) / base:.2f} of the memory of that pass and its weights"
        yield f"  {name}", f"{ratio(times[name], times['step']):.1f}x, and {memory}"
