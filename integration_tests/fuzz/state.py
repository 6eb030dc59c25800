"""All of the process's state that a guard could leave changed."""

import random
import sys

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import nn

from tests.support import global_state

from .loop import digest

_NAMESPACES = (torch, F, torch.autograd, torch.Tensor, nn.Module, torch.autocast, torch.inference_mode)


def attributes():
    """The functions that a patch could replace. Take it before the run, and give it to `state_since`."""
    ours = {("", name): value for name, value in global_state().items()}
    return ours | {
        (space.__name__, name): value for space in _NAMESPACES for name, value in vars(space).items() if callable(value)
    }


def state_since(before):
    cuda, now = torch.backends.cuda, attributes()
    return {
        "patched attributes": sorted(".".join(key) for key in before.keys() & now.keys() if now[key] != before[key]),
        "compiled graphs": torch._dynamo.utils.counters["stats"]["unique_graphs"],
        "attention backends": (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()),
        "functorch level": torch._C._functorch.maybe_current_level(),
        "saved-tensor hooks": torch._C._autograd._saved_tensors_hooks_is_enabled(),
        "forward AD": (torch.autograd.forward_ad._current_level, torch._C._is_fwd_grad_enabled()),
        "dispatch keys": str((torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set())),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.is_autocast_cache_enabled()),
        "grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()),
        "matmul level": torch.get_float32_matmul_precision(),
        "random state": (digest(torch.get_rng_state()), random.random()),
        "profile function": sys.getprofile() is None,
    }
