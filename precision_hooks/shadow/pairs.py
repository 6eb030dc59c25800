"""A real tensor beside its shadow: all of it, or the rows that were sampled."""

from typing import NamedTuple

import torch

from ..trace.op import Node
from .engine import Shadow
from .picks import Picks, replaced, take
from .sampling import thinned
from .store import can_shadow


class Pair(NamedTuple):
    """Both may be views. Do not write to them."""

    real: torch.Tensor
    exact: torch.Tensor
    is_sampled: bool
    picks: Picks

    def cut(self, other: torch.Tensor, whole_dim: int) -> torch.Tensor:
        """The same rows of a tensor that has the real one's shape, but for `whole_dim`."""
        return take(other, replaced(self.picks, whole_dim % other.dim(), range(other.size(whole_dim))))


def pair(shadow: Shadow, tensor: torch.Tensor, *, whole_dim: int | None = None, whole: bool = False) -> Pair | None:
    """None if no such part has a shadow. `whole_dim` must not be cut, and with `whole` nothing may be."""
    sample = shadow.store.sample(tensor) if shadow.store.has(tensor) and can_shadow(tensor) else None
    if sample is None:
        return None
    whole_dim = None if whole_dim is None else whole_dim % tensor.dim()
    picks, real, exact = thinned(sample, tensor.shape, shadow.budget.kept, whole_dim)
    is_sampled = exact.shape != tensor.shape
    is_cut_wrongly = is_sampled and (
        whole or (whole_dim is not None and len(picks[whole_dim]) < tensor.size(whole_dim))
    )
    return None if is_cut_wrongly else Pair(real, exact, is_sampled, picks)


def latest_pairs(shadow: Shadow, most: int) -> list[tuple[Node, Pair]]:
    """The last results that have a shadow and that somebody still holds, each with the op that made it.

    Their real values are copies from when they were made: by now a rollout engine may have unmapped them.
    """
    found = []
    for handle, (picks, real, exact) in shadow.store.latest(most):
        writer = shadow.graph.writer(handle)
        if writer is not None:
            found.append((writer, Pair(real, exact, exact.numel() < handle.numel(), picks)))
    return found
