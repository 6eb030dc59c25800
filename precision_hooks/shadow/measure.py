"""How far a tensor is from its shadow. On an accelerator the numbers stay there until the pass has ended."""

import math
from typing import NamedTuple

import torch
from torch.linalg import vector_norm

from ..policy.formats import format_of
from ..trace.masks import HIDDEN
from ..util.readback import Readback

_FEW = 1 << 13  # values, for which the number of calls matters more than their speed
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
    sunk: float = 0.0  # how many of those are -inf
    replaced: float = 0.0  # how many real values are finite while their shadow is not, and so took its place
    gap_l1: float = 0.0
    size_l1: float = 0.0

    @property
    def error(self) -> float:
        return self.gap / self.size if self.size else 0.0


class RangeLosses(NamedTuple):
    """Counts of values, for a cast to 8 bits."""

    flushed: float = 0.0  # to zero
    saturated: float = 0.0  # at the format's largest value or past it, so a clamp before the cast counts
    nonzero: float = 0.0  # before the cast


def measure(
    numbers: Readback, real: torch.Tensor, shadow: torch.Tensor, *, l1: bool = False, without_masks: bool = False
) -> tuple[slice, torch.Tensor]:
    """Note a `Reading`. Returns where it is, and the shadow with real values in place of any inf or NaN of its own.

    Call it where autograd records nothing.
    `without_masks` is for a tensor that is marked as holding a mask, whose size would drown the error of the rest.
    """
    if real.is_complex():
        where, mended = measure(numbers, torch.view_as_real(real), torch.view_as_real(shadow), l1=l1)
        return where, torch.view_as_complex(mended)
    if real.itemsize == 1:  # torch promotes no 8-bit float
        real = real.float()
    gap, kept = real - shadow, shadow
    counts: tuple[torch.Tensor | float, ...] = (0.0, 0.0, 0.0, 0.0)
    norms = (_norm(gap), _norm(kept)) if real.is_cpu and not without_masks else (math.nan, math.nan)
    if not sum(norms) < _HUGE:
        real = real.to(shadow.dtype)
        is_own, is_bad = kept.isfinite(), ~real.isfinite()
        overflowed = is_bad & is_own
        counts = is_bad.sum(), overflowed.sum(), (overflowed & (real < 0)).sum(), (~(is_bad | is_own)).sum()
        ordinary = torch.maximum(kept.abs(), gap.abs()) < _HUGE
        if without_masks:
            ordinary &= real > HIDDEN
        gap, kept, shadow = gap.where(ordinary, 0), kept.where(ordinary, 0), shadow.where(is_own, real)
        norms = _norm(gap), _norm(kept)
    sums = (gap.abs().sum(), kept.abs().sum()) if l1 else ()
    return numbers.add(*norms, real.numel(), *counts, *sums), shadow


def note_range_losses(numbers: Readback, source: torch.Tensor, result: torch.Tensor) -> slice:
    """Note the `RangeLosses` of a cast, from the real values before it and after it."""
    target = format_of(result.dtype)
    assert target is not None
    sizes = source.detach().float().abs()
    is_nonzero = sizes > 0
    flushed = is_nonzero & (result.detach().float() == 0)
    return numbers.add(flushed.sum(), (sizes >= target.largest).sum(), is_nonzero.sum())


def _norm(tensor: torch.Tensor) -> torch.Tensor | float:
    if not tensor.is_cpu:
        return vector_norm(tensor)  # type: ignore[no-any-return]
    if tensor.numel() > _FEW and tensor.is_contiguous():  # several times as fast, and more exact
        flat = tensor.view(-1)
        return math.sqrt(flat.dot(flat))
    return vector_norm(tensor).item()  # type: ignore[no-any-return]
