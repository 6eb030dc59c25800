"""A small Llama under FSDP2 on two gloo ranks: what float32 modules cost, and the memory of a watched step."""

import functools
import io
import json
import os
import socket
import statistics
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, redirect_stderr

import torch
import torch.distributed as dist

from precision_hooks import fsdp_policy, guard_model, shard_fp32_modules

from .matmuls import speed_up_emulated
from .shadow import peak_bytes
from .timing import Rows, interleave, ratio, settle_down, timed

PATTERNS = {"no option": [], "a float32 head": ["lm_head"], "float32 norms": ["norm"]}


def run(device: str) -> Rows:
    """Always on the CPU."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address, "-m", __name__]
    settings = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(
        command, env=os.environ | settings, stdout=subprocess.PIPE, text=True, timeout=1800, check=True
    )
    yield from json.loads(done.stdout.splitlines()[-1])


def build(patterns: list[str], tokens: int = 128) -> tuple[torch.nn.Module, Callable[[], None]]:
    from torch.distributed.fsdp import fully_shard
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4, "num_attention_heads": 4}
    model, ids = LlamaForCausalLM(LlamaConfig(vocab_size=4096, **sizes)), torch.randint(4096, (2, tokens))
    shard_fp32_modules(model, patterns)
    for unit in (*model.model.layers, model):
        fully_shard(unit, mp_policy=fsdp_policy("bf16-mixed"))
    optimizer = torch.optim.AdamW(model.parameters())

    def step() -> None:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return model, step


def on_each_rank() -> Rows:
    steps = {name: build(patterns)[1] for name, patterns in PATTERNS.items()}
    times = interleave({name: functools.partial(timed, step) for name, step in steps.items()}, rounds=9)
    yield "a step with no option", f"{statistics.median(times['no option']) * 1e3:.0f} ms"
    for name, step in steps.items():
        with torch.profiler.profile() as profiler:
            step()
        collectives = Counter(event.name for event in profiler.events() if event.name.startswith("c10d::"))
        counts = ", ".join(f"{number} {op.removeprefix('c10d::').strip('_')}" for op, number in collectives.items())
        yield f"  {name}", f"{ratio(times[name], times['no option']):.2f}x, {counts}"
    peaks = []
    for guarded in (False, True):
        model, step = build([], tokens=1280)
        with redirect_stderr(io.StringIO()), guard_model(model) if guarded else nullcontext():
            peaks.append(peak_bytes(step, "cpu") / 2**20)
    yield "peak memory of a watched step on 2 x 1,280 tokens", f"{peaks[1] - peaks[0]:.0f} MB above {peaks[0]:.0f} MB"


if __name__ == "__main__":
    settle_down()
    speed_up_emulated()
    dist.init_process_group("gloo")
    rows = list(on_each_rank())
    if dist.get_rank() == 0:
        print(json.dumps(rows))
    dist.destroy_process_group()
