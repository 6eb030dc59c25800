"""What was asked and what was seen, as plain values. Observers make them, rules read them; none holds a tensor."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from .options import Options
from .policy.devices import Device, Support
from .policy.precision import FP32, HALF, Precision

Key = tuple[str | None, str]  # a tensor's model and name, which outlast a cast
OPTION = "the guard's precision option"  # as the source of a request
LARGE_SHARE = 1 / 3  # of a run's updates


# What was asked


class Request(NamedTuple):
    """One place that has a say in the precision. `fix` tells how to stop it from overruling an earlier one."""

    source: str
    precision: Precision
    fix: str = ""
    may_be_meant: bool = False
    misspelt: str = ""  # a value that the framework does not know, and takes for `precision` without a word


class Wording(NamedTuple):
    """How one way in spells the fixes."""

    ask_for: Callable[[Precision], str | None] = lambda precision: None  # where only the guard's option can say it
    autocast: str = "remove the block that disables or replaces autocast, or ask for the precision that you get"
    clip: str = "call scaler.unscale_(optimizer) before you clip"
    compensate: str = "use an optimizer with Kahan summation or stochastic rounding"
    cast_when: str = "before the optimizer is built"  # so that nothing casts the weights back
    cast_by: tuple[str, torch.dtype] | None = None  # a setting of the framework's that has cast the model, and to what
    has_flags: bool = False  # the guard's options come from the command line


class Settings(NamedTuple):
    """A framework's settings. The last of the `requests` wins; a framework at its default has none."""

    device: Device
    requests: tuple[Request, ...] = ()
    autocast: torch.dtype | None = None
    has_scaler: bool = False
    accumulation: int = 1
    rank: int = 0
    world_size: int = 1
    wording: Wording = Wording()
    steps_before: int = 0  # those of the run that this one resumes, as the framework counts them
    applied: Precision | None = None  # what the adapter made of the `precision` option
    casts_model: bool = False  # under a `-true` precision it casts weights and batches, and its default is 32-true
    runs_loop: bool = False  # it builds all optimizers before it trains, and says where batches and steps end
    is_by_hand: bool = False  # there is no framework: the user's own code sets the precision and steps the optimizers


class Engine(NamedTuple):
    """The policy of a wrapper. A dtype of `None` follows the weights."""

    name: Literal["DDP", "FSDP1", "FSDP2", "DeepSpeed"]
    ranks: int
    computed: tuple[torch.dtype | None, ...] = (None,)  # one for each different unit, the largest first
    reduced: torch.dtype | None = None
    accumulated: torch.dtype | None = None
    master: torch.dtype | None = None
    scales_loss: bool = False
    nccl: tuple[int, ...] | None = None  # its version, if it carries the collectives

    @property
    def owns_weights(self) -> bool:
        return self.name != "DDP"


@dataclass(frozen=True)
class Run:
    """What every rule may know about the run."""

    options: Options
    settings: Settings
    precision: Precision = FP32
    requests: tuple[Request, ...] = ()  # from the user's wish to what wins; none if nobody asked for a precision
    engine: Engine | None = None
    all_names: Callable[[], Iterable[str]] = tuple
    stored: Collection[torch.dtype] = ()  # the dtypes of the models' tensors
    sizes: Mapping[str | None, int] = field(default_factory=dict)  # how many weights each model has

    @property
    def uses_16_bits(self) -> bool:
        return self.precision.compute_dtype.itemsize <= 2 or any(dtype in HALF for dtype in self.stored)

    @property
    def computes_in_float16(self) -> bool:
        return self.precision.compute_dtype == torch.float16

    @property
    def asked(self) -> Precision:
        """It differs from `precision` where something overruled it."""
        return self.requests[0].precision if self.requests else self.precision

    @property
    def weight_dtype(self) -> torch.dtype:
        return self.options.weight_dtype or self.precision.weight_dtype

    @property
    def is_sharded(self) -> bool:
        return self.engine is not None and self.engine.owns_weights

    def excludes(self, item: "Named") -> bool:
        return self.options.exclude.match(item.names, item.classes)

    def keeps(self, item: "Named") -> bool:
        in_fp32_module = self.options.fp32_modules.match_owner(item.names, item.classes)
        return in_fp32_module or self.options.keep_fp32.match_within(item.names, item.classes)


# What a model holds


@dataclass(frozen=True, slots=True)
class Named:
    """A tensor or a module: all its names, and the classes of the modules at and above it."""

    model: str | None
    names: tuple[str, ...]
    classes: Collection[type]

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def key(self) -> "Key":
        return self.model, self.name


@dataclass(frozen=True, slots=True)
class TensorInfo(Named):
    """A parameter or buffer as it is really stored, whatever a wrapper shows."""

    dtype: torch.dtype
    shape: tuple[int, ...] | None  # None until a lazy module has run
    is_buffer: bool = False
    is_quantized: bool = False
    requires_grad: bool = False
    trained: bool = False
    quantized_as: str = ""  # such as "nf4"

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point and not self.is_quantized

    @property
    def size(self) -> int:
        return torch.Size(self.shape or ()).numel()


class Model(NamedTuple):
    label: str
    tensors: list[TensorInfo]
    engine: Engine | None = None
    loader: Literal["transformers", "peft", None] = None
    settled: bool = True  # no more optimizers are expected
    unproven: Collection[Key] = ()  # an optimizer holds them, but only a gradient would show that they are trained
    compensated: Collection[Key] = ()  # 16-bit, under an optimizer that makes up for rounding
    is_guess: bool = False  # the run has ended before any gradient
    loaded_as: torch.dtype | None = None  # what its config says, if it has one


class Site(NamedTuple):
    """Where an op ran: the innermost guarded module, and the user's line."""

    module: Named | None
    line: str


# Facts before the first step


class Requests(NamedTuple):
    """Everyone who had a say, from the user's wish to what wins."""

    chain: tuple[Request, ...]


class DeviceSupport(NamedTuple):
    precision: Precision
    support: Support
    alternatives: tuple[str, ...]


class PatternUse(NamedTuple):
    """The patterns of one option that no tensor has matched, or the ops of one list that never ran."""

    option: str
    unused: tuple[str, ...]


class RankStates(NamedTuple):
    """The different states among the ranks, each with the ranks that are in it."""

    states: list[tuple[list[int], "RankState"]]


class RankState(NamedTuple):
    settings: Mapping[str, str]
    tensors: Mapping[str, Mapping[str, tuple[str, str]]]  # model, name: what makes it the same tensor, and its dtype


class Resumed(NamedTuple):
    saved: str


class RoundedState(NamedTuple):
    """Kinds of optimizer state that the optimizer keeps in float32, and that came back with a 16-bit dtype's bits."""

    optimizer: str
    dtypes: Mapping[str, torch.dtype]
    is_cast_on_load: bool  # they now have that dtype


class GradientSum(NamedTuple):
    """How many batches a step adds up, and the trained tensors that collect them."""

    batches: int
    tensors: list[TensorInfo]


class BufferCasts(NamedTuple):
    """Buffers that a cast narrowed: each with its new dtype and its largest relative change."""

    casts: list[tuple[TensorInfo, torch.dtype, float]]
    made_real: Sequence[TensorInfo] = ()  # complex ones that had an imaginary part


class ZeroGradientStep(NamedTuple):
    """A simulation of the optimizer made NaN from a zero gradient in these tensors' dtype, and not in float32."""

    optimizer: str
    eps: float | None
    tensors: list[TensorInfo]


# Facts from the steps


class Matmuls(NamedTuple):
    """The ops that autocast lowers, by the dtype that they ran in."""

    counts: Mapping[torch.dtype, int]
    work: Mapping[torch.dtype, int]  # multiply-adds, of those inside the guarded models
    first_wrong: Site | None
    doubt: str = ""  # why this may not be the whole picture


class Replicas(NamedTuple):
    """What `nn.DataParallel`'s replicas computed in, and the autocast around it, if any."""

    autocast: torch.dtype | None
    work: Mapping[torch.dtype, int]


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


class LostDecay(NamedTuple):
    """Weight decay that should have taken `total` off these tensors, and that a 16-bit copy of the optimizer drops."""

    optimizer: str
    steps: int
    total: float
    tensors: list[TensorInfo]


class Average(NamedTuple):
    """Tensors that follow trained ones. `stuck` of their `far` values stayed put through `steps` steps of writes."""

    tensors: list[TensorInfo]
    far: int
    stuck: int
    steps: int
    is_named: bool = True  # if the average is in no known module, `tensors` are those that it follows

    @property
    def has_stalled(self) -> bool:
        return self.far >= 16 and self.stuck > self.far / 2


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


class LossScale(NamedTuple):
    peak: float
    now: float
    backoff: float
    origin: tuple[str, Site] | None = None  # the op whose backward pass makes the bad gradients


class NonFinite(NamedTuple):
    """The first step with inf or NaN, what is known of their origin, and what they have spoiled."""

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


# Facts from the float32 shadow


class OpCall(NamedTuple):
    name: str
    site: Site
    dtype: torch.dtype  # of its result
    is_guarded: bool = True  # False in a module that no framework was given, which the guard's options cannot reach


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


class SpoiledLoss(NamedTuple):
    """A 16-bit overflow that nothing hid."""

    op: OpCall
    modules: tuple[Named, ...]
    region: Region | None


Fault = Amplification | HiddenOverflow | SpoiledLoss
