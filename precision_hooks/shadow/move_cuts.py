"""Ops that rearrange values along each dimension by itself, so that a sample is simply carried to its new places."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .cuts import Call, Costs, Cut, Given, Operand
from .picks import Index, Picks, as_index, count, on_device
from .sampling import Reader
from .views import Layout, translate

_NOWHERE = -1


class _Way(NamedTuple):
    """Along one dimension."""

    source: Callable[[int], int]  # of a place of the result
    target: Callable[[int], int]  # one of the places that a place of the input goes to


_STAY = _Way(int, int)


class Move(Cut):
    """The op is not called at all: its input is read at the places that the picked ones come from."""

    def __init__(self, source: torch.Tensor, shape: torch.Size, ways: dict[int, _Way], filling: float = 0.0) -> None:
        if source.dim() < len(shape):
            source = source[(None,) * (len(shape) - source.dim())]
        self._ways, self._filling = [ways.get(dim, _STAY) for dim in range(len(shape))], filling
        self._operand = Operand("self", source, tuple(range(len(shape))))
        super().__init__({}, shape, [self._operand])

    def offer(self, operand: Operand, picks: Picks) -> dict[int, Index] | None:
        found = {}
        for dim, index in enumerate(picks):
            targets = sorted(place for place in map(self._ways[dim].target, index) if 0 <= place < self.shape[dim])
            if len(index) < operand.tensor.size(dim) and targets:
                found[dim] = as_index(targets)
        return found

    def costs(self, picks: Picks, reader: Reader) -> Costs:
        yield 2 * count(picks), range(len(picks))

    def compute(self, picks: Picks, reader: Reader, call: Call) -> Any:
        sources = [
            index if way is _STAY else tuple(map(way.source, index))
            for way, index in zip(self._ways, picks, strict=True)
        ]
        inside = (index if isinstance(index, range) else as_index([max(0, at) for at in index]) for index in sources)
        values = reader.read(self._operand.tensor, tuple(inside))
        for dim, index in enumerate(sources):
            if _NOWHERE in index:
                is_filled = on_device(index, values.device) == _NOWHERE
                values = values.masked_fill(is_filled.view(-1, *[1] * (len(picks) - dim - 1)), self._filling)
        return values


class Reshape(Cut):
    """One that copies. It arrives whole under inference mode."""

    def __init__(self, source: torch.Tensor, shape: torch.Size) -> None:
        self._layouts = _dense_layout(source.shape), _dense_layout(shape)
        super().__init__({}, shape, [Operand("self", source, (None,) * source.dim())])

    def offer(self, operand: Operand, picks: Picks) -> dict[int, Index] | None:
        found = translate(self._layouts[0], picks, self._layouts[1])
        if found is None:
            return None
        return {dim: index for dim, index in enumerate(found.picks) if len(index) < self.shape[dim]}

    def costs(self, picks: Picks, reader: Reader) -> Costs:
        yield 2 * count(picks), range(len(picks))

    def compute(self, picks: Picks, reader: Reader, call: Call) -> Any:
        back = translate(self._layouts[1], picks, self._layouts[0])
        forth = back and translate(self._layouts[0], back.picks, self._layouts[1])
        if not (back and forth and forth.picks == picks):
            return None
        return forth.apply(reader.read(self.operands[0].tensor, back.picks))


def _dense_layout(shape: torch.Size) -> Layout:
    return Layout(shape, tuple(shape[dim + 1 :].numel() for dim in range(len(shape))), 0)


def repeat(given: Given, shape: torch.Size) -> Move:
    source = given["self"]
    sizes = enumerate([*[1] * (len(shape) - source.dim()), *source.shape])
    return Move(source, shape, {dim: _rolled(size, 0) for dim, size in sizes if size != shape[dim]})


def roll(given: Given, shape: torch.Size) -> Move | None:
    dims = [dim % len(shape) for dim in given.get("dims", ())]
    if not dims or len(set(dims)) < len(dims):
        return None
    shifts = zip(dims, given["shifts"], strict=True)
    return Move(given["self"], shape, {dim: _rolled(shape[dim], shift) for dim, shift in shifts})


def flip(given: Given, shape: torch.Size) -> Move:
    return Move(given["self"], shape, {dim % len(shape): _flipped(shape[dim]) for dim in given["dims"]})


def pad(name: str, given: Given, shape: torch.Size) -> Move | None:
    source, widths, mode = given["self"], given["pad" if "pad" in given else "padding"], given.get("mode", name)
    if mode == "circular" or not source.numel():
        return None
    dims = reversed(range(len(shape) - len(widths) // 2, len(shape)))
    ways = {dim: _padded(source.size(dim), before, mode) for dim, before in zip(dims, widths[::2], strict=True)}
    return Move(source, shape, ways, given.get("value") or 0.0)


def enlarge(given: Given, shape: torch.Size) -> Move | None:
    """To the nearest neighbour, by whole factors."""
    source = given["self" if "self" in given else "input"]
    factors = {dim: shape[dim] // source.size(dim) for dim in range(2, len(shape))}
    scales = given.get("scale_factors") or [value for name, value in given.items() if name.startswith("scales")]
    if any(shape[dim] % source.size(dim) for dim in factors) or any(scale and scale % 1 for scale in scales):
        return None
    return Move(source, shape, {dim: _enlarged(factor) for dim, factor in factors.items()})


def _rolled(size: int, shift: int) -> _Way:
    return _Way(lambda place: (place - shift) % size, lambda place: (place + shift) % size)


def _flipped(size: int) -> _Way:
    return _Way(lambda place: size - 1 - place, lambda place: size - 1 - place)


def _enlarged(factor: int) -> _Way:
    return _Way(lambda place: place // factor, lambda place: place * factor)


def _padded(size: int, before: int, mode: str) -> _Way:
    def source(place: int) -> int:
        place -= before
        if 0 <= place < size:
            return place
        if mode.startswith("reflect"):
            return -place if place < 0 else 2 * (size - 1) - place
        return min(max(place, 0), size - 1) if mode.startswith("replicat") else _NOWHERE

    return _Way(source, lambda place: place + before)
