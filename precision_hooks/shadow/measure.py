"""How far a tensor is from its shadow. On an accelerator the numbers stay there until the pass has ended."""

import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch.linalg import vector_norm

MASK = -9984.0  # -10,000 in bfloat16: this and anything lower is what attention masks hold
_HUGE = 1e17  # its square still fits float32
_PAGE = 512  # a lone number takes 512 bytes on a GPU, so they are stacked


def may_be(flag: torch.Tensor) -> bool:
    """The flag where reading it is free, and else True. It guards work that is harmless when the flag is false."""
    return not flag.is_cpu or bool(flag)


class Numbers:
    """A list of scalars, wherever they live, that is read with one wait for each device."""

    def __init__(self) -> None:
        self._values: list[float] = []
        self._places: dict[torch.device, list[int]] = defaultdict(list)
        self._loose: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
        self._pages: dict[torch.device, list[torch.Tensor]] = defaultdict(list)

    def add(self, *scalars: torch.Tensor | float) -> slice:
        first = len(self._values)
        for scalar in scalars:
            if isinstance(scalar, torch.Tensor) and not scalar.is_cpu:
                self._places[scalar.device].append(len(self._values))
                self._loose[scalar.device].append(scalar.float())
                if len(self._loose[scalar.device]) == _PAGE:
                    self._pages[scalar.device].append(torch.stack(self._loose.pop(scalar.device)))
                scalar = math.nan
            self._values.append(float(scalar))
        return slice(first, len(self._values))

    def read(self) -> list[float]:
        while self._loose:
            device, loose = self._loose.popitem()
            self._pages[device].append(torch.stack(loose))
        while self._pages:
            device, pages = self._pages.popitem()
            for place, value in zip(self._places.pop(device), torch.cat(pages).tolist(), strict=True):
                self._values[place] = value
        return self._values


class Reading(NamedTuple):
    """L2 and L1 norms of the gap and of the shadow, over the values that are finite in both."""

    gap: float = 0.0
    size: float = 0.0
    values: float = 0.0
    non_finite: float = 0.0  # how many real values are
    overflowed: float = 0.0  # how many of those have a finite shadow
    gap_l1: float = 0.0
    size_l1: float = 0.0

    @property
    def error(self) -> float:
        return self.gap / self.size if self.size else 0.0


def measure(
    numbers: Numbers,
    real: torch.Tensor,
    shadow: torch.Tensor,
    *,
    l1: bool = False,
    without_masks: bool = False,
    may_be_mask: bool = False,
) -> tuple[slice, torch.Tensor]:
    """Note a `Reading`. Returns where it is, and the shadow with real values in place of any inf or NaN of its own."""
    if real.is_complex():
        where, mended = measure(numbers, torch.view_as_real(real), torch.view_as_real(shadow), l1=l1)
        return where, torch.view_as_complex(mended)
    gap, kept = real.to(shadow.dtype, copy=True).sub_(shadow), shadow
    counts: tuple[torch.Tensor | float, ...] = (0.0, 0.0)
    norms = (_norm(gap), _norm(kept)) if real.is_cpu else (math.nan, math.nan)
    if not sum(norms) < _HUGE or (without_masks and real.min() <= MASK):
        is_own = shadow.isfinite()
        if may_be_mask:  # one that overflows is as good as before
            is_own &= ~(real.isinf() & ((shadow <= MASK) | (shadow >= MASK * MASK)))
        shadow = torch.where(is_own, shadow, real)
        spoiled = ~real.isfinite()
        counts = spoiled.sum(), (spoiled & shadow.isfinite()).sum()
        ordinary = (shadow.abs() < _HUGE) & (gap.abs() < _HUGE)
        if without_masks:
            ordinary &= real > MASK
        gap, kept = gap.where(ordinary, 0), shadow.where(ordinary, 0)
        norms = _norm(gap), _norm(kept)
    sums = (gap.abs().sum(), kept.abs().sum()) if l1 else ()
    return numbers.add(*norms, real.numel(), *counts, *sums), shadow


def _norm(tensor: torch.Tensor) -> torch.Tensor | float:
    if tensor.is_cpu and tensor.is_contiguous():  # several times as fast
        return math.sqrt((flat := tensor.view(-1)).dot(flat))
    return vector_norm(tensor)  # type: ignore[no-any-return]


def extremes(numbers: Numbers, tensor: torch.Tensor) -> slice:
    """Note the lowest and the highest value. Both are NaN if any value is."""
    if not tensor.is_contiguous():  # `aminmax` would copy it
        return numbers.add(tensor.amin(), tensor.amax())
    return numbers.add(*torch.aminmax(tensor))
