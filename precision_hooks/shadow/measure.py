"""How far a tensor is from its shadow. On an accelerator the numbers stay there until the pass has ended."""

import math
from typing import NamedTuple

import torch
from torch.linalg import vector_norm

from ..util.readback import Readback

MASK = -9984.0  # -10,000 in bfloat16: this and anything lower is what attention masks hold
_HUGE = 1e17  # its square still fits float32


def may_be(flag: torch.Tensor) -> bool:
    """The flag where reading it is free, and else True. It guards work that is harmless when the flag is false."""
    return not flag.is_cpu or bool(flag)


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
    numbers: Readback,
    real: torch.Tensor,
    shadow: torch.Tensor,
    *,
    l1: bool = False,
    without_masks: bool = False,
    may_be_mask: bool = False,
) -> tuple[slice, torch.Tensor]:
    """Note a `Reading`. Returns where it is, and the shadow with real values in place of any inf or NaN of its own."""
    real = real.detach()
    if real.is_complex():
        where, mended = measure(numbers, torch.view_as_real(real), torch.view_as_real(shadow), l1=l1)
        return where, torch.view_as_complex(mended)
    gap, kept = real.to(shadow.dtype, copy=True).sub_(shadow.detach()), shadow.detach()
    counts: tuple[torch.Tensor | float, ...] = (0.0, 0.0)
    norms = (_norm(gap), _norm(kept)) if real.is_cpu else (math.nan, math.nan)
    if not sum(norms) < _HUGE or (without_masks and real.min() <= MASK):
        is_own = shadow.isfinite()
        if may_be_mask:  # one that overflows is as good as before
            is_own &= ~(real.isinf() & ((shadow <= MASK) | (shadow >= MASK * MASK)))
        shadow = torch.where(is_own, shadow, real)
        is_bad = ~real.isfinite()
        counts = is_bad.sum(), (is_bad & shadow.isfinite()).sum()
        ordinary = (shadow.abs() < _HUGE) & (gap.abs() < _HUGE)
        if without_masks:
            ordinary &= real > MASK
        gap, kept = gap.where(ordinary, 0), shadow.detach().where(ordinary, 0)
        norms = _norm(gap), _norm(kept)
    sums = (gap.abs().sum(), kept.abs().sum()) if l1 else ()
    return numbers.add(*norms, real.numel(), *counts, *sums), shadow


def _norm(tensor: torch.Tensor) -> torch.Tensor | float:
    if tensor.is_cpu and tensor.is_contiguous():  # several times as fast
        return math.sqrt((flat := tensor.view(-1)).dot(flat))
    return vector_norm(tensor)  # type: ignore[no-any-return]
