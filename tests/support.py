"""Small models, and subprocesses that cannot outlive their test."""

import gc
import os
import signal
import socket
import subprocess
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from precision_hooks.compat.patch_list import When, patches_in_place
from precision_hooks.util.state import autocast_depth

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ROOT = Path(__file__).resolve().parent.parent
_device = "cpu"


def device():
    """Where the helpers train: "cuda" in a test marked `gpu`, and in the second run of one marked `also_on_cuda`."""
    return _device


class Net(nn.Module):
    def __init__(self, width=32, dropout=0.0):
        super().__init__()
        self.up, self.norm, self.head = nn.Linear(8, width), nn.LayerNorm(width), nn.Linear(width, 1)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return self.head(self.dropout(F.gelu(self.norm(self.up(x)))))


class Waves(nn.Module):
    """Has a buffer that 16 bits would round, and one of running statistics."""

    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.logspace(0, -3, 8))
        self.mix, self.stats, self.head = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.stats(self.mix(x * self.frequencies)))


class Moments(nn.Module):
    """A norm that takes the variance from two moments, which cancel when the mean is large."""

    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        variance = (x * x).mean(-1, keepdim=True) - mean * mean
        return (x - mean) / (variance.abs() + 1e-3).sqrt()


def stack_of(depth, norm, offset=8.0):
    """Equal layers, each a Linear whose outputs lie around `offset`, and a norm."""
    layers = [nn.Sequential(OrderedDict(mix=nn.Linear(8, 8), norm=norm())) for _ in range(depth)]
    for layer in layers:
        nn.init.constant_(layer.mix.bias, offset)
    return nn.Sequential(OrderedDict(layers=nn.Sequential(*layers), head=nn.Linear(8, 1)))


def llama(**config):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(**{**sizes, "num_attention_heads": 1, **config}))


def points(steps, dtype=FP32, seed=5):
    x = torch.randn(32, 8, generator=torch.Generator().manual_seed(seed))
    return [(x.to(dtype), (x[:, :1] - x[:, 1:2]).to(dtype))] * steps


def sentences(steps, vocabulary=48):
    return [torch.randint(vocabulary, (2, 16), generator=torch.Generator().manual_seed(5))] * steps


def squared_error(net, batch):
    return (net(batch[0]).float() - batch[1].float()).square().mean()


def language_loss(net, batch):
    return net(input_ids=batch, labels=batch).loss


def adamw(lr=1e-2, **settings):
    return lambda params: torch.optim.AdamW(params, lr=lr, **{"weight_decay": 0.0, **settings})


def sgd(lr=1e-2, **settings):
    return lambda params: torch.optim.SGD(params, lr=lr, **settings)


def weights(module):
    return {name: p.detach().clone() for name, p in module.named_parameters()}


def unmoved(before, module, part=""):
    """The share of the weights that still have their first value."""
    flags = [(p == before[name].to(p)).flatten() for name, p in module.named_parameters() if part in name]
    return torch.cat(flags).float().mean().item()


def random_states():
    """torch's, on the CPU and on every card that the test may use."""
    cards = torch.cuda.get_rng_state_all() if device() == "cuda" else []
    return [state.tolist() for state in (torch.get_rng_state(), *cards)]


def rules(report):
    """Whether bf16 is emulated depends on the machine."""
    return [finding.rule for finding in report.findings if finding.rule != "emulated-precision"]


def finding(report, rule):
    (only,) = [finding for finding in report.findings if finding.rule == rule]
    return only


def own_faults(report):
    return [entry for entry in report.not_checked if "the guard's own check failed" in entry]


def global_state():
    """Everything process-wide that a guard touches. A callback's patches stay for as long as a test's variables do."""
    from torch._dynamo import eval_frame, output_graph

    hooks = nn.modules.module
    steps = sys.modules["torch.optim.optimizer"]
    patches = (f"{patch.owner}.{name}" for patch, name in patches_in_place() if patch.when is not When.CALLBACK)
    return {
        "patches": sorted(patches),
        "module hooks": len(hooks._global_forward_pre_hooks) + len(hooks._global_forward_hooks),
        "optimizer hooks": len(steps._global_optimizer_pre_hooks) + len(steps._global_optimizer_post_hooks),
        "modes": torch._C._len_torch_dispatch_stack() + torch._C._len_torch_function_stack(),
        "backward": torch.autograd._engine_run_backward,
        "scaler": [vars(torch.amp.GradScaler)[name] for name in ("scale", "unscale_", "step")],
        "dynamo": (eval_frame._callback_from_stance, eval_frame._is_skip_guard_eval_unsafe_stance),
        "compiler": output_graph.OutputGraph.call_user_compiler,
        "autocast depth": autocast_depth(),
        "default dtype": torch.get_default_dtype(),
        "garbage collector": gc.isenabled(),
    }


def reset_accelerate():
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(True)
        state.GradientState._reset_state()


def on_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(60)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def python(*arguments, env=None, timeout=240, cwd=None):
    """Run Python to its end. At the timeout, it is killed with all its ranks."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1"}
    environment |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    environment = {name: value for name, value in (environment | (env or {})).items() if value is not None}
    command = [str(part) for part in (sys.executable, *arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, cwd=cwd, text=True, start_new_session=True, **pipes) as process:
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            import psutil

            for child in psutil.Process(process.pid).children(recursive=True):  # launchers start sessions of their own
                child.kill()
            os.killpg(process.pid, signal.SIGKILL)
            raise AssertionError(f"timed out: {command}\n{process.communicate(timeout=30)[1][-4000:]}") from None
    return subprocess.CompletedProcess(command, process.returncode, out, err)
