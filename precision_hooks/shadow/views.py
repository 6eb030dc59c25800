"""Finds a sample of one view of a storage in another view of it: after a reshape, a transpose or a slice.

A place in a storage is a number whose digits are a view's indices, and whose bases follow from its strides. To change
the view, digits are split and joined until they have the other's strides.
"""

import functools
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from .picks import Index, Picks, as_index, everything, overlap, replaced, shape_of, take

_MOST_PLACES = 1 << 16  # of one dimension, unless they follow each other: each is a Python int


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()))


class _Digit(NamedTuple):
    stride: int
    dim: int | None  # None for the last digit of a view that steps over values
    span: range  # what the view reaches of it


class _NoSample(Exception):
    """The two views share no places that picks can describe."""


@dataclass
class Translation:
    """The picks in the other view, and the way from the sample's values to theirs."""

    picks: Picks = ()
    first_order: tuple[int, ...] = ()
    selections: list[tuple[tuple[int, ...], Picks]] = field(default_factory=list)  # a shape, and what stays of it
    last_shape: tuple[int, ...] = ()
    last_order: tuple[int, ...] = ()

    def apply(self, values: torch.Tensor) -> torch.Tensor:
        values = values.permute(self.first_order)
        for shape, picks in self.selections:
            values = take(values.reshape(shape), picks)
        return values.reshape(self.last_shape).permute(self.last_order).expand(shape_of(self.picks))


@functools.lru_cache(1024)
def translate(source: Layout, picks: Picks, target: Layout) -> Translation | None:
    """As much of the sample as the target shows and picks can describe. None if that is nothing."""
    try:
        return _Translator(source, picks).to(target)
    except _NoSample:
        return None


class _Translator:
    """The sample as a stride and an index for each digit, from the highest."""

    def __init__(self, source: Layout, picks: Picks) -> None:
        digits = _digits(source)
        self._strides = [digit.stride for digit in digits]
        self._indices = [span if dim is None else _shifted(picks[dim], span.start) for _, dim, span in digits]
        self._found = Translation(first_order=_order(digits, source))

    def to(self, target: Layout) -> Translation:
        digits, found = _digits(target), self._found
        strides = [digit.stride for digit in digits]
        for stride in strides:
            self._split_at(stride)
        for at in reversed(range(len(self._strides))):
            if self._strides[at] not in strides:
                self._join(at)
        picks, sizes = list(everything(target.shape)), {}
        for at, (_, dim, span) in enumerate(digits):
            (inside,), (index,) = overlap((self._indices[at],), (span,))
            self._select(at, inside)
            self._indices[at] = index
            if dim is not None:
                picks[dim], sizes[dim] = index, len(index)
        order = _order(digits, target)
        found.picks, found.last_shape = tuple(picks), tuple(sizes.get(dim, 1) for dim in order)
        found.last_order = tuple(map(order.index, range(len(order))))
        return found

    def _split_at(self, stride: int) -> None:
        while stride not in self._strides:
            at = next(at for at, each in enumerate(self._strides) if each < stride)
            if stride % self._strides[at]:
                self._join(at)
            elif at and self._strides[at - 1] % stride:
                self._join(at - 1)
            else:
                self._split(at, stride // self._strides[at])

    def _join(self, at: int) -> None:
        """This digit with the next lower one."""
        outer, inner = self._indices[at : at + 2]
        base = self._strides[at] // self._strides[at + 1]
        if isinstance(outer, range) and isinstance(inner, range) and (len(outer) == 1 or len(inner) == base):
            joined: Index = range(outer[0] * base + inner[0], outer[-1] * base + inner[-1] + 1)
        elif len(outer) * len(inner) > _MOST_PLACES:
            raise _NoSample
        else:
            joined = tuple(high * base + low for high in outer for low in inner)
        self._indices[at : at + 2] = [joined]
        del self._strides[at]

    def _split(self, at: int, base: int) -> None:
        index = self._indices[at]
        outer: Index
        inner: Index
        if isinstance(index, range) and index.start % base == 0 == index.stop % base:
            outer, inner = range(index.start // base, index.stop // base), range(base)
        elif index[0] // base == index[-1] // base:
            outer, inner = as_index([index[0] // base]), _shifted(index, -(index[0] // base) * base)
        elif len(index) > _MOST_PLACES:
            raise _NoSample
        else:
            groups: dict[int, dict[int, int]] = {}
            for position, place in enumerate(index):
                groups.setdefault(place // base, {})[place % base] = position
            largest = max(groups.values(), key=len)
            outer = as_index([high for high, group in groups.items() if group.keys() >= largest.keys()])
            inner = as_index(list(largest))
            self._select(at, as_index([groups[high][low] for high in outer for low in inner]))
        self._indices[at : at + 1] = [outer, inner]
        self._strides.insert(at, self._strides[at] * base)

    def _select(self, at: int, positions: Index) -> None:
        if not positions:
            raise _NoSample
        if len(positions) < len(self._indices[at]):
            shape = shape_of(tuple(self._indices))
            self._found.selections.append((shape, replaced(everything(shape), at, positions)))


def _digits(layout: Layout) -> list[_Digit]:
    """From the highest. Windows that overlap, and diagonals, have none."""
    dims = [dim for dim, size in enumerate(layout.shape) if size > 1 and layout.strides[dim]]
    ordered: list[tuple[int, int | None]] = sorted(((layout.strides[dim], dim) for dim in dims), reverse=True)
    if not ordered or ordered[-1][0] > 1:
        ordered.append((1, None))
    digits: list[_Digit] = []
    rest = layout.offset
    for stride, dim in ordered:
        start, rest = divmod(rest, stride)
        span = range(start, start + (1 if dim is None else layout.shape[dim]))
        if digits and (digits[-1].stride % stride or span.stop * stride > digits[-1].stride):
            raise _NoSample
        digits.append(_Digit(stride, dim, span))
    return digits


def _order(digits: list[_Digit], layout: Layout) -> tuple[int, ...]:
    """The view's dimensions as its digits come, and then those that have none."""
    order = [digit.dim for digit in digits if digit.dim is not None]
    return (*order, *(dim for dim in range(len(layout.shape)) if dim not in order))


def _shifted(index: Index, by: int) -> Index:
    if isinstance(index, range):
        return range(index.start + by, index.stop + by)
    return tuple(place + by for place in index)
