"""How a run's figures move from one shadowed pass to a later one."""

from collections.abc import Mapping
from typing import NamedTuple

from .figures import LargestActivation
from .model import Site


class HistoryRow(NamedTuple):
    """One point of each curve. A figure that was not measured has no key."""

    step: int
    values: Mapping[str, float]


class ShadowedPasses(NamedTuple):
    """What has been compared with float32 so far."""

    steps: tuple[int, ...]  # the first few, and the last. Empty in a run that only evaluates
    total: int
    least_share: float  # of the ops that lead to the loss
    is_sampled: bool


class Float16Growth(NamedTuple):
    """The largest float16 activation of a later pass, and of the earlier pass in which that was smallest."""

    largest: LargestActivation
    step: int
    earlier: float
    earlier_step: int


class GradientAtStep(NamedTuple):
    step: int
    error: float  # relative. Where part of it cannot be measured, as under FSDP, this is the rest
    norm: float  # of float32's gradient
    source: Site | None = None  # where most of the error comes in
    loss: float | None = None


class GradientDrift(NamedTuple):
    """The first pass whose gradient was compared with float32's, and a later one."""

    first: GradientAtStep
    now: GradientAtStep
