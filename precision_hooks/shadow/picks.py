"""A sample of a tensor is a choice of places along each of its dimensions. This makes, takes and compares them.

The places are worked out on the host, from shapes alone, so no device is waited for.
"""

import functools
import math
from collections.abc import Sequence

import torch

Index = range | tuple[int, ...]  # places along one dimension; a range has a step of 1
Picks = tuple[Index, ...]
_RUNS = 4


def everything(shape: Sequence[int]) -> Picks:
    return tuple(map(range, shape))


def shape_of(picks: Picks) -> tuple[int, ...]:
    return tuple(map(len, picks))


def count(picks: Picks) -> int:
    return math.prod(map(len, picks))


def replaced(picks: Picks, dim: int, index: Index) -> Picks:
    return (*picks[:dim], index, *picks[dim + 1 :])


def as_index(places: Sequence[int]) -> Index:
    """A range if they follow each other, since that needs no copy."""
    run = range(places[0], places[0] + len(places)) if places else range(0)
    return run if isinstance(places, range) or tuple(places) == tuple(run) else tuple(places)


@functools.lru_cache(256)
def spread(size: int, most: int) -> Index:
    """At most this many places, in four runs: at the start, at the end, and two between. Either end may be padding.

    Fewer places lie among the more, so tensors that were sampled apart still have rows in common.
    """
    if most >= size:
        return range(size)
    if most < _RUNS:
        return as_index(sorted((0, size - 1, size // 3)[: max(1, most)]))
    length = most // _RUNS
    starts = (run * (size - length) // (_RUNS - 1) for run in range(_RUNS))
    return as_index([start + step for start in starts for step in range(length)])


def halved(index: Index, size: int) -> Index:
    """Of a dimension of this size. One that joins two, such as batch and position, must still split into them."""
    if index == spread(size, len(index)):
        return spread(size, len(index) // 2)
    return as_index(index[: len(index) // 2])


@functools.lru_cache(1024)
def overlap(known: Picks, wanted: Picks) -> tuple[Picks, Picks]:
    """Where the places that both have are among the known ones, and among the wanted ones, which may repeat."""
    pairs = [_overlap(*both) for both in zip(known, wanted, strict=True)]
    return tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)


def common(one: Index, other: Index) -> Index:
    places = _overlap(one, other)[0]
    return one[places.start : places.stop] if isinstance(places, range) else tuple(one[at] for at in places)


def _overlap(known: Index, wanted: Index) -> tuple[Index, Index]:
    if isinstance(known, range) and isinstance(wanted, range):
        first = max(known.start, wanted.start)
        end = max(first, min(known.stop, wanted.stop))
        return range(first - known.start, end - known.start), range(first - wanted.start, end - wanted.start)
    if isinstance(wanted, range):
        found = [(at, place - wanted.start) for at, place in enumerate(known) if place in wanted]
    elif isinstance(known, range):
        found = [(place - known.start, at) for at, place in enumerate(wanted) if place in known]
    else:
        positions = {place: at for at, place in enumerate(known)}
        found = [(positions[place], at) for at, place in enumerate(wanted) if place in positions]
    return as_index([pair[0] for pair in found]), as_index([pair[1] for pair in found])


def take(tensor: torch.Tensor, picks: Picks) -> torch.Tensor:
    """A view, if all picks are ranges. Nothing but the picked values is ever copied."""
    view, key = _narrowed(tensor, picks)
    if key and view.itemsize == 1:  # older torch cannot index 8-bit floats
        return view.view(torch.uint8)[key].view(view.dtype)
    return view[key] if key else view


def put(tensor: torch.Tensor, picks: Picks, values: torch.Tensor) -> None:
    view, key = _narrowed(tensor, picks)
    view[key or ...] = values


def on_device(index: Index, device: torch.device) -> torch.Tensor:
    """Each use gets its own copy, on its own stream."""
    if isinstance(index, range):
        return torch.arange(index.start, index.stop, device=device)
    return _on_host(index).to(device, non_blocking=True)


@functools.lru_cache(256)
def _on_host(index: tuple[int, ...]) -> torch.Tensor:
    return torch.tensor(index, dtype=torch.int64, device="cpu")


def forget_picks() -> None:
    """Equal layers share their picks within a pass. After it they would only hold memory."""
    for cached in (spread, overlap, _on_host):
        cached.cache_clear()


def _narrowed(tensor: torch.Tensor, picks: Picks) -> tuple[torch.Tensor, tuple[slice | torch.Tensor, ...]]:
    """The view that the ranges give, and the key that picks the rest from it."""
    listed = [dim for dim, index in enumerate(picks) if not isinstance(index, range)]
    # torch would move the dimensions around if a slice came between two lists.
    indexed = range(listed[0], listed[-1] + 1) if listed else range(0)
    for dim, index in enumerate(picks):
        if dim not in indexed and len(index) != tensor.size(dim):
            tensor = tensor.narrow(dim, index[0] if index else 0, len(index))
    key: list[slice | torch.Tensor] = [slice(None)] * indexed.start
    for dim in indexed:
        places = on_device(picks[dim], tensor.device)
        key.append(places if dim == indexed[-1] else places.view(-1, *[1] * (indexed[-1] - dim)))
    return tensor, tuple(key)
