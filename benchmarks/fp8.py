"""A watched step with torchao's fp8 layers, beside the same Llama's in bfloat16."""

import functools
from contextlib import nullcontext
from importlib.util import find_spec

import torch

from precision_hooks import guard_model

from .timing import Rows, interleave, ratio, timed

SIZES = {
    "narrow": {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4},
    "wide": {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 1, "num_attention_heads": 8},
}
TOKENS = {"narrow": 256, "wide": 1024}


def run(device: str) -> Rows:
    if find_spec("torchao") is None:
        yield "skipped", "torchao is not installed"
        return
    for label, sizes in SIZES.items():
        variants = {
            f"{kind}, {watching}": functools.partial(_three_steps, device, label, kind == "fp8", watching == "watched")
            for kind in ("bfloat16", "fp8")
            for watching in ("unguarded", "watched")
        }
        times = interleave(variants, rounds=3)
        for kind in ("bfloat16", "fp8"):
            cost = ratio(times[f"{kind}, watched"], times[f"{kind}, unguarded"])
            yield f"a watched step in {kind}, width {sizes['hidden_size']:,}, {TOKENS[label]:,} tokens", f"{cost:.2f}x"


def _three_steps(device: str, label: str, in_fp8: bool, is_guarded: bool) -> float:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(vocab_size=4096, **SIZES[label])).to(device)
    if in_fp8:  # a CPU's own fp8 kernel is so slow that it would hide our cost
        config = Float8LinearConfig(emulate=device == "cpu")
        convert_to_float8_training(model, config=config, module_filter_fn=lambda module, name: name != "lm_head")
    optimizer, ids = torch.optim.AdamW(model.parameters()), torch.randint(4096, (2, TOKENS[label] // 2), device=device)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()

    step()  # so that the optimizer's state exists
    with guard_model(model, optimizer) if is_guarded else nullcontext():
        return timed(lambda: [step() for _ in range(3)])
