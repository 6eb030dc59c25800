"""Modules that run on other threads, as `nn.DataParallel`'s replicas do. No mode reaches there, but hooks do."""

import threading
from collections import Counter
from collections.abc import Container
from typing import Any

import torch
from torch import nn

from ..compat.events import MODULE_CALLS
from ..compat.walk import is_replica


class OtherThreads:
    def __init__(self) -> None:
        self.modules: Container[int] = ()
        self.is_paused = False  # in the backward pass, autograd's own threads recompute checkpoints
        self.have_run = self.have_replicas = False
        self.work: Counter[torch.dtype] = (
            Counter()
        )  # of their linear and convolution layers, by the dtype of the result
        self.callers_autocast: torch.dtype | None = None  # around `nn.DataParallel`
        self._thread = threading.get_ident()

    def before_module(self, module: nn.Module) -> None:
        if isinstance(module, nn.DataParallel) and torch.is_autocast_enabled("cuda"):
            self.callers_autocast = torch.get_autocast_dtype("cuda")

    def after_module(self, module: nn.Module, args: Any, result: Any) -> None:
        if self.is_paused or threading.get_ident() == self._thread:
            return
        if is_replica(module) or id(module) in self.modules:
            self.have_run, self.have_replicas = True, self.have_replicas or is_replica(module)
            weight = vars(module).get("weight", dict(module.named_parameters(recurse=False)).get("weight"))
            is_matmul = (
                isinstance(weight, torch.Tensor) and weight.dim() > 1 and "Embedding" not in type(module).__name__
            )
            if is_matmul and isinstance(result, torch.Tensor) and result.is_floating_point():
                self.work[result.dtype] += result.numel() * weight.shape[1:].numel()  # type: ignore[union-attr]

    def before_compiled_module(self) -> None:
        MODULE_CALLS.remove(self)

    def before_compiled_call(self, own_frames: int) -> None:
        MODULE_CALLS.remove(self)
