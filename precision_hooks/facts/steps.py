"""What the steps show."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch

from .model import Named, Site, TensorInfo

LARGE_SHARE = 1 / 3  # of a run's updates
_FEWEST_FAR_VALUES = 16  # of a moving average. Of fewer, most may stay put by chance


class Updates(NamedTuple):
    """For tensors that the optimizer rounds to nearest: the share of a first update that rounding removes."""

    optimizer: str
    lost: list[tuple[TensorInfo, float, float | None]]  # tensor, share, peak rate


class UpdatesSoFar(NamedTuple):
    """The share of all movement, by size, that rounding has removed: of all weights, and of each 16-bit tensor."""

    optimizer: str
    steps: int
    share: float
    tensors: list[tuple[TensorInfo, float]]
    scope: str = ""  # as for `LostShare`


class LostShare(NamedTuple):
    """Of all updates up to the last check, to those weights that can be sampled."""

    share: float
    weights: int
    trained: int  # of all these

    @property
    def scope(self) -> str:
        """In words, if it is much less than everything."""
        is_nearly_all = self.weights >= 0.9 * self.trained
        return "" if is_nearly_all else f" to {self.weights:,} of {self.trained:,} trained weights"


class PassesWatched(NamedTuple):
    """Of the training passes in the watched steps."""

    watched: int
    total: int


class LostDecay(NamedTuple):
    """Weight decay that should have taken `total` off these tensors, and that a 16-bit copy of the optimizer drops."""

    optimizer: str
    steps: int
    total: float
    tensors: list[TensorInfo]


class Average(NamedTuple):
    """Tensors that follow trained ones. Their updates around `step` left `stuck` of their `far` values as they were."""

    tensors: list[TensorInfo]
    far: int
    stuck: int
    step: int
    is_named: bool = True  # if the average is in no known module, `tensors` are those that it follows

    @property
    def has_stalled(self) -> bool:
        return self.far >= _FEWEST_FAR_VALUES and self.stuck > self.far / 2


class FrozenChange(NamedTuple):
    """Samples of 16-bit weights that nothing trains, now and at the first step."""

    tensors: list[TensorInfo]
    steps: int
    distance: float  # the L2 norm of their change, relative to their own
    spared: int  # of the values that are fine enough to hold the usual change: how many are exactly as they were
    nudged: int  # and how many have moved by one or two steps, up or down


class LostMerge(NamedTuple):
    """A change to frozen weights that only their smallest values could hold."""

    tensors: list[TensorInfo]
    unchanged: float


class RunningStatistics(NamedTuple):
    """16-bit vectors among the buffers that training keeps changing."""

    tensors: list[TensorInfo]


class WholeNumbers(NamedTuple):
    """Whole numbers before and after they were put in `dtype`."""

    dtype: torch.dtype
    distinct: int
    distinct_after: int
    changed: int
    largest: int
    gap: int  # the largest number that divides every difference between them
    spacing: float  # between neighbouring values of the dtype, at the largest


class InputCast(NamedTuple):
    name: str
    numbers: WholeNumbers


class InputCollapse(NamedTuple):
    """Real values in a batch, whose spread is small beside their size, before and after they were put in `dtype`."""

    name: str
    part: str  # which of its values, if not all
    dtype: torch.dtype
    distinct: int
    distinct_after: int
    mean: float
    error: float  # of the rounding, as a share of their standard deviation


class RangeCast(NamedTuple):
    site: Site
    numbers: WholeNumbers


class LogProbabilities(NamedTuple):
    site: Site
    dtype: torch.dtype
    classes: int


class Strays(NamedTuple):
    """What never moved: an optimizer's tensors outside every model, and parameters with a gradient but no optimizer."""

    optimizer: str
    orphan_shapes: list[tuple[int, ...]]
    unowned: list[TensorInfo]
    master_shapes: Sequence[tuple[int, ...]] = ()  # of its tensors outside every model that do move


class StaleCache(NamedTuple):
    """Autocast's cache lived through a step, and the next forward pass cast none of these weights afresh."""

    tensors: list[TensorInfo]
    line: str


class BackwardAutocast(NamedTuple):
    """Float32 matmuls in a compiled graph, whose gradients were computed in `dtype`."""

    sites: list[Site]
    dtype: torch.dtype
    error: float  # relative, of the worst gradient; infinite if it overflowed


class Backward(NamedTuple):
    """The first backward pass."""

    scaled: bool
    line: str


class ScaledGradients(NamedTuple):
    """The largest gradient after the backward pass, and when the scaler got to it."""

    scale: float
    before: float
    after: float
    line: str
    is_unscaled: bool = False  # then they are from when the scaler had unscaled it, and from just before the update


class Origin(NamedTuple):
    """The op that first made inf or NaN."""

    op: str  # empty where the values came from outside the trace
    site: Site
    size: int = 1  # of the result
    is_certain: bool = True  # or else `op` names a region, or a few ops of which it is one


class BadGradients(NamedTuple):
    """Of the last backward pass that was traced."""

    origin: Origin | None


class LossScale(NamedTuple):
    peak: float
    now: float
    backoff: float
    origin: Origin | None = None  # the op whose backward pass makes the bad gradients
    stuck_for: int = 0  # skipped steps in a row, where the scale can fall no further


class NonFinite(NamedTuple):
    """The first step with inf or NaN, what is known of their origin, and what they have ruined."""

    step: int
    first: str  # what went first; rules/non_finite.py lists the answers
    op: str = ""
    site: Site | None = None
    in_activations: bool = False  # and not only in a single number, such as the mean of nothing
    in_gradients: bool = False
    watched: tuple[bool, ...] = ()  # whether the loss was finite in each watched step, if it began in those
    weights: Sequence[TensorInfo] = ()
    statistics: Sequence[TensorInfo] = ()
    state: Sequence[TensorInfo] = ()  # the parameters whose optimizer state is bad
    is_op_certain: bool = True


class BadOutput(NamedTuple):
    """An evaluation's result holds inf or NaN."""

    number: int  # of the pass
    source: Named | None  # the module that returned it, if the step method did not
    origin: Origin | None = None


class Recurrence(NamedTuple):
    """A later case that adds nothing to what has been told."""

    case: NonFinite


class Halt(NamedTuple):
    """What `stop_on_non_finite` stops for. There are no `tensors` if the bad values are on another rank."""

    step: int
    cause: Literal["gradients", "update"]
    tensors: Sequence[TensorInfo] = ()
    known: NonFinite | None = None


class Change(NamedTuple):
    """Something that differs from the start of training."""

    kind: Literal["dtype", "round trip", "matmul", "spawn", "autocast"]
    before: str
    after: str
    step: int
    tensors: Sequence[TensorInfo] = ()


class Unchecked(NamedTuple):
    subjects: tuple[type | str, ...]  # kinds of fact
    reason: str
