"""Measures each module's output, and the loss, against their shadows."""

from typing import NamedTuple

import torch

from ..facts import Named
from ..trace.graph import extremes
from .engine import Measured, Shadow
from .measure import may_be, measure
from .pairs import pair
from .store import wide

_LOWEST_ACTIVATION = -1e30  # anything lower is a mask, as is a dtype's lowest value


class ModuleCall(NamedTuple):
    """The slices are places in the graph's numbers."""

    module: Named
    kind: str  # its class
    dtype: torch.dtype
    writer: int | None
    reading: slice | None
    extremes: slice
    is_replayed: bool
    is_sampled: bool


class LossNote(NamedTuple):
    writer: int | None
    values: slice  # the real loss, and its shadow


class ModuleMeter:
    def __init__(self, shadow: Shadow) -> None:
        self.calls: list[ModuleCall] = []
        self.loss: LossNote | None = None
        self._shadow, self._graph = shadow, shadow.graph

    def add_output(self, module: Named, kind: str, real: torch.Tensor, *, is_replayed: bool) -> None:
        numbers, writer = self._graph.numbers, self._writer(real)
        found = pair(self._shadow, real)
        of_writer = self._shadow.measured.get(-1 if writer is None else writer, Measured())
        reading = of_writer.result
        if found:
            reading = measure(numbers, found.real, found.exact)[0]
        elif reading is None:  # it is its own shadow, and weighs as much as the module's other calls
            reading = measure(numbers, real, real.detach().to(wide(real.dtype)))[0]
        ends = numbers.add(*extremes(_without_masks(real)))
        is_sampled = found is not None and found.is_sampled
        self.calls.append(ModuleCall(module, kind, real.dtype, writer, reading, ends, is_replayed, is_sampled))

    def add_loss(self, real: torch.Tensor) -> None:
        """The first one counts."""
        if self.loss is None and real.numel() == 1 and real.is_floating_point():
            found = pair(self._shadow, real)
            exact = found.exact if found else real
            self.loss = LossNote(self._writer(real), self._graph.numbers.add(real.sum(), exact.sum()))

    def _writer(self, real: torch.Tensor) -> int | None:
        node = self._graph.maker(real)
        return None if node is None else node.index


def _without_masks(real: torch.Tensor) -> torch.Tensor:
    values = real.abs() if real.is_complex() else real
    if values.itemsize == 1:  # 8-bit dtypes have no kernels for this
        return values.to(torch.bfloat16)
    mask = max(_LOWEST_ACTIVATION, torch.finfo(values.dtype).min)
    return values.masked_fill(values <= mask, 0) if may_be(values.amin() <= mask) else values
