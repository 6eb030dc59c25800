"""A real tensor beside its shadow: all of it, or the rows that were sampled."""

from typing import NamedTuple

import torch

from ..compat.tensors import last_block
from ..trace.op import Node
from .engine import Shadow


class Pair(NamedTuple):
    """Both are views. Do not write to them."""

    real: torch.Tensor
    exact: torch.Tensor
    is_sampled: bool

    def cut(self, other: torch.Tensor, whole_dim: int) -> torch.Tensor:
        """The same rows of a tensor that has the real one's shape, but for `whole_dim`."""
        rows = [slice(-size, None) for size in self.real.shape]
        rows[whole_dim] = slice(None)
        return other[tuple(rows)]


def pair(shadow: Shadow, tensor: torch.Tensor, *, whole_dim: int | None = None, whole: bool = False) -> Pair | None:
    """None if no such part has a shadow. `whole_dim` must not be cut, and with `whole` nothing may be."""
    if not shadow.store.has(tensor):
        return None
    parts = [tensor.detach()] if whole else [tensor.detach(), last_block(tensor, shadow.budget.sample or 1)]
    for part in parts:
        is_cut_wrongly = whole_dim is not None and part.size(whole_dim) < tensor.size(whole_dim)
        if is_cut_wrongly or part.numel() > shadow.budget.other:
            continue
        if (exact := shadow.store.read(part)) is not None:
            return Pair(part, exact, part.numel() < tensor.numel())
    return None


def latest_pairs(shadow: Shadow, most: int) -> list[tuple[Node, Pair]]:
    """The last results that have a shadow and that somebody still holds, each with the op that made it."""
    found = ((shadow.graph.writer(tensor), pair(shadow, tensor)) for tensor in shadow.store.latest(most))
    return [(node, each) for node, each in found if node and each]
