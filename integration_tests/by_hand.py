"""What `fp32_modules` stands for, written out."""

import torch
from torch import nn


class InFloat32(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.register_buffer("outside", torch.zeros(1))  # takes the dtype that the model is cast to

    def _apply(self, function, recurse=True):
        return super()._apply(function, recurse=False)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            result = self.inner(x.float())
        return result.to(self.outside.dtype)


def cast_by_hand(net, *names):
    for name in names:
        parent, _, key = name.rpartition(".")
        setattr(net.get_submodule(parent), key, InFloat32(net.get_submodule(name)))
    return net


class Spy(nn.Module):
    """Notes the dtype of its input, and whether autocast is on."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def forward(self, x):
        self.seen.add((x.dtype, torch.is_autocast_enabled("cpu")))
        return x * 1
