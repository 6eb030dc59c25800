"""What the float32 shadow shows."""

from typing import NamedTuple

import torch

from .model import Named, Site


class OpCall(NamedTuple):
    name: str
    site: Site
    dtype: torch.dtype  # of its result


class Region(NamedTuple):
    """The modules that hold a stretch of ops, in each equal layer that it may damage."""

    whole: tuple[str, ...]  # the innermost that holds all of it, unless only the model itself does
    parts: tuple[str, ...]  # those that hold its ops
    all_names: tuple[str, ...]  # of every module
    in_16_bits: tuple[str, ...] = ()  # those of the parts whose ops are

    def cure(self, *, is_true: bool, is_overflow: bool) -> tuple[str, ...]:
        """Under a `-true` precision a module's output goes back to 16 bits, so one must hold the whole stretch."""
        if is_true:
            return self.whole
        if is_overflow and self.in_16_bits:  # large values travel far, but are safe in float32
            return self.in_16_bits
        return self.whole or self.parts


class Amplification(NamedTuple):
    """An op whose result is far further from float32's than its inputs were. Errors are relative."""

    op: OpCall
    before: float
    after: float
    feeds: OpCall | None  # for a cancellation: the op that then needs the digits
    roundings: tuple[OpCall, ...]  # where the rounding came in
    casts: tuple[OpCall, ...]  # those of them that the code itself asks for
    is_from_batch: bool  # no layer lies before it
    modules: tuple[Named, ...]  # the op's, and its equals in other layers
    region: Region | None


class HiddenOverflow(NamedTuple):
    """Beyond the memory budget, `share` and `after` are not known."""

    op: OpCall
    share: float | None  # of its values that overflowed
    hidden_by: OpCall
    after: float | None  # the relative error that is left
    is_cast: bool
    modules: tuple[Named, ...]
    region: Region | None


class NonFiniteLoss(NamedTuple):
    """A 16-bit overflow that nothing hid."""

    op: OpCall
    modules: tuple[Named, ...]
    region: Region | None


class ChangedChoice(NamedTuple):
    """Over one line's calls: how many choices a cast after the last layer would have changed."""

    op: OpCall
    what: str  # such as "top-2 picks"
    changed: float
    total: float  # for a threshold, of its rarer outcome
    values: float
    is_noise: bool  # in float32 they are all but equal, as a policy's ratios are in its first pass
    roundings: tuple[OpCall, ...]  # since the last layer, from the first
    modules: tuple[Named, ...]


class RoundedResult(NamedTuple):
    rounding: OpCall  # of the largest values
    first_rounding: OpCall
    size: float  # of those values
    error: float  # as a share of the result's spread; or of its size, for a sum
    terms: int  # if it is a sum
    lines: tuple[str, ...]  # of the ops since the last layer


class RunningSum(NamedTuple):
    """A 16-bit total that each evaluation pass adds to."""

    op: OpCall
    terms: int = 0


Fault = Amplification | HiddenOverflow | NonFiniteLoss
Outcome = ChangedChoice | RoundedResult | RunningSum
