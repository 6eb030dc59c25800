"""Measures each parameter's gradient against its shadow, as it arrives."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from ..compat.distributed import once_arrived
from ..compat.tensors import local, plain
from ..compat.walk import registry
from ..facts import Key
from ..trace.modules import ModuleIndex
from .engine import Shadow
from .measure import may_be
from .pairs import pair
from .store import can_shadow, wide

_PIECE = 1 << 20  # values that are widened at a time
_COUNTED = 1 << 14  # about this many values of each piece tell how many underflow
_FINGERPRINT = 64  # values by which a `.grad` is known again


class GradientSums(NamedTuple):
    """Squared norms over the values that are finite, and counts."""

    gap: float = 0.0
    real: float = 0.0
    exact: float = 0.0
    underflowed: float = 0.0
    nonzero: float = 0.0  # in float32
    not_finite: float = 0.0


@dataclass
class GradientNote:
    """One parameter's gradient, with those that later backward passes added to it."""

    parameter: Key | None
    makers: list[int | None] = field(default_factory=list)  # None for a gradient that was not followed
    sums: list[slice] = field(default_factory=list)  # where the graph's numbers hold the `GradientSums` of its pieces


class _Total(NamedTuple):
    """What `.grad` should hold if nothing has touched it since, and how far that is from float32's."""

    note: GradientNote
    fingerprint: torch.Tensor
    error: torch.Tensor  # in bfloat16: three digits of an error are plenty


class GradientMeter:
    """A gradient that was there before the pass does not count, nor does an average across ranks."""

    def __init__(self, shadow: Shadow, modules: ModuleIndex, *, accumulates: bool) -> None:
        """If it `accumulates`, it keeps two bytes for each weight, in case another backward pass adds to `.grad`."""
        self.notes: list[GradientNote] = []
        self._shadow, self._modules, self._accumulates = shadow, modules, accumulates
        self._names: dict[int, tuple[Key, torch.Tensor]] = {}  # each is held, so that no other takes its `id`
        self._totals: dict[int, _Total] = {}

    def learn_names(self, modules: Iterable[nn.Module]) -> None:
        """Of their own parameters. FSDP shows those that get the gradients only while the module runs."""
        for module in modules:
            if (named := self._modules.names.get(id(module))) is None:
                continue
            for key, parameter in registry(module, False).items():
                if parameter is not None and id(parameter) not in self._names:
                    name = f"{named.name}.{key}" if named.name else key
                    self._names[id(parameter)] = (named.model, name), parameter

    def add(self, parameter: torch.Tensor, gradient: torch.Tensor) -> None:
        """Before it is added to `.grad`. Its shadow goes afterwards: the optimizer is not compared."""
        if not gradient.numel() or not local(gradient).numel():
            return
        note = GradientNote(self._names[id(parameter)][0] if id(parameter) in self._names else None)
        real = plain(once_arrived(gradient))
        maker = self._shadow.graph.maker(real) if real is not None and can_shadow(real) else None
        found = pair(self._shadow, real) if real is not None and maker else None
        if real is None or maker is None or (found and found.is_sampled):
            note.makers.append(None)
            self.notes.append(note)
            return
        exact = found.exact if found else real
        self._shadow.store.forget(real)
        total, earlier = self._totals.pop(id(parameter), None), plain(parameter.grad)
        if total and earlier is not None and earlier.shape == real.shape and _is_still(earlier, total):
            note, exact, real = total.note, earlier.to(wide(earlier.dtype)) - total.error + exact, earlier + real
        else:
            self.notes.append(note)
        note.makers.append(maker.index)
        note.sums = [self._measure(*pieces) for pieces in zip(_pieces(real), _pieces(exact), strict=True)]
        if self._accumulates and not real.is_complex():
            self._totals[id(parameter)] = _Total(note, _fingerprint(real), (real - exact).to(torch.bfloat16))

    def clear(self) -> None:
        self._names.clear()
        self._totals.clear()

    def _measure(self, real: torch.Tensor, exact: torch.Tensor) -> slice:
        real, exact = real.float().flatten(), exact.float().flatten()
        gap = real - exact
        not_finite: torch.Tensor | float = 0.0
        if may_be(~gap.sum().isfinite()):
            is_finite = gap.isfinite()
            not_finite = (~is_finite).sum()
            real, exact, gap = (each.where(is_finite, 0) for each in (real, exact, gap))
        step = len(real) // _COUNTED | 1
        nonzero = exact[::step] != 0
        underflowed = nonzero & (real[::step] == 0)
        squares = [each.dot(each) for each in (gap, real, exact)]
        return self._shadow.graph.numbers.add(*squares, step * underflowed.sum(), step * nonzero.sum(), not_finite)


def _pieces(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    tensor = torch.atleast_1d(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
    return tensor.split(max(1, _PIECE * len(tensor) // tensor.numel()))  # type: ignore[no-any-return]


def _fingerprint(gradient: torch.Tensor) -> torch.Tensor:
    """Its extremes show a change that the sample misses, as in the few rows of an embedding that were used."""
    step = gradient.numel() // _FINGERPRINT | 1
    return torch.cat([gradient.flatten()[::step], torch.stack([gradient.amin(), gradient.amax()])])


def _is_still(gradient: torch.Tensor, total: _Total) -> bool:
    return torch.equal(_fingerprint(gradient).to(total.fingerprint), total.fingerprint)
