"""Small copies of large tensors. Taking one never waits for the device."""

from collections.abc import Sequence
from typing import TypeVar

import torch

from ..compat.tensors import plain

_Item = TypeVar("_Item")
_VALUES_PER_PROBE = 1 << 18


def sample(tensor: object, size: int) -> torch.Tensor | None:
    """A copy of up to `size` evenly spread values, in the tensor's dtype. Tensors of one shape give the same places."""
    if (dense := plain(tensor)) is None or not dense.untyped_storage().size():  # FSDP frees storage under a view
        return None
    dense, total = dense.detach().as_subclass(torch.Tensor), dense.numel()
    stride = 1 if total <= size else (total // size) | 1  # odd, so as not to stay in one column
    if dense.is_contiguous():
        return dense.view(-1)[::stride][:size].clone()
    places, index = torch.arange(0, total, stride, device=dense.device)[:size], []
    for length in reversed(dense.shape):  # MPS has no `take`, and `unravel_index` waits for the device
        index.append(places % length)
        places = places // length
    return dense[tuple(reversed(index))]


def spread(items: Sequence[_Item], most: int) -> Sequence[_Item]:
    """At most this many of the items, from all over the sequence."""
    return items if len(items) <= most else [items[at * len(items) // most] for at in range(most)]


def size_for(tensors: int) -> int:
    """How many values to take from each of this many tensors, so that memory does not grow with the model."""
    return max(16, min(4096, _VALUES_PER_PROBE // max(1, tensors)))
