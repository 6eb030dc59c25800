"""What the float32 shadow shows."""

from typing import NamedTuple

import torch

from .model import Named, Site


class OpCall(NamedTuple):
    name: str
    site: Site
    dtype: torch.dtype  # of its result


class Region(NamedTuple):
    """The modules that hold a stretch of ops, in all equal layers."""

    whole: tuple[str, ...]  # the innermost that holds all of it, unless only the model itself does
    parts: tuple[str, ...]  # those that hold its ends
    all_names: tuple[str, ...]  # of every module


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


Fault = Amplification | HiddenOverflow | NonFiniteLoss


class ShadowedShare(NamedTuple):
    """Of the ops that round on the way to the loss."""

    share: float
