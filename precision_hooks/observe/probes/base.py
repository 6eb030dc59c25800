"""What a probe can see, what it may need, and the events that it can answer."""

from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar, Protocol

import torch
from torch import nn

from ...compat.frames import compiled_calls
from ...facts import Named, NonFinite, Run, Settings, Site, Unchecked
from ...report import Finding
from ...trace.sites import here
from ...trace.tracer import Op, Tracer
from ..model.inventory import Inventory
from ..model.ownership import Ownership
from ..optimizer.trials import Simulations
from ..threads import OtherThreads


class Host(Protocol):
    """A framework, as its adapter shows it."""

    def settings(self) -> Settings: ...

    def scaler(self) -> Any: ...

    def autocast(self) -> str:
        """A short description of the framework's autocast, which stays the same as long as that does."""

    def other_modules(self) -> Mapping[str, nn.Module]:
        """Modules that callbacks hold, by label."""

    def log(self, findings: Mapping[Finding, str], step: int) -> None:
        """Pass findings, with their texts, on to the framework's loggers."""


class Need(Enum):
    """A probe whose needs a run does not meet is left out, and its rules go in `not_checked`."""

    VALUES = auto()  # of tensors, read in mid-step
    WATCH = auto()  # the watched steps
    BACKWARD = auto()  # to hear of backward passes
    OPS = auto()
    GRADIENTS = auto()
    SCALER = auto()
    WHOLE_WEIGHTS = auto()  # in their own shapes


@dataclass
class ProbeContext:
    get_run: Callable[[], Run]
    inventory: Inventory
    host: Host
    tell: Callable[[object], None]
    is_listed_op: Callable[[], bool]  # whether the op lists have cast the op that is running
    steps: int = 0
    steps_before: int = 0  # a resume
    batch: object = None  # the latest, if the framework shows it
    tracer: Tracer | None = None
    non_finite: NonFinite | None = None  # the latest case
    is_reopened: bool = False  # a probe traces this step, though the watched ones are over
    scale_has_collapsed: bool = False
    bad_gradients_from: tuple[str, Site] | None = None  # in the last backward pass that was traced
    scaler: Any = None
    work: Counter[torch.dtype] = field(default_factory=Counter)  # of the guarded models' matmuls
    threads: OtherThreads = field(default_factory=OtherThreads)
    simulations: Simulations = field(default_factory=Simulations)
    modules: Mapping[int, Named] = field(default_factory=dict)
    compiled: bool = False  # compiled code has run, and may have hidden some ops
    partial: bool = False  # a step had more ops than are watched
    has_resumed: bool = False  # from a checkpoint
    lost_share: float | None = None  # of all updates up to the last check, if 16-bit weights have been measured

    def __post_init__(self) -> None:
        self.ownership = Ownership(self.inventory)

    @property
    def run(self) -> Run:
        return self.get_run()

    @property
    def step(self) -> int:
        """The number of the step that is under way, as messages give it."""
        return self.steps_before + self.steps + 1

    def site(self) -> Site:
        return here(self.modules)

    def may_compute(self) -> bool:
        """Whether an op of ours is safe here. Inside a compiled call it is not."""
        return not (self.compiled and compiled_calls())


class Probe:
    """Override the events that you need. One that raises ends the probe, and its rules go in `not_checked`."""

    facts: ClassVar[tuple[type, ...]]  # the kinds that it tells
    needs: ClassVar[tuple[Need, ...]] = ()
    ops: ClassVar[Container[str] | None] = None  # those that it wants to hear of, if not all
    outlasts: ClassVar[bool] = False  # it begins in the watched steps, and goes on until it is `done`
    is_light: ClassVar[bool] = False  # it belongs to the later light checks
    always_runs: ClassVar[bool] = False  # it is needed even if its rules are off

    def __init_subclass__(cls) -> None:
        if unknown := [name for name in vars(cls) if not name.startswith("_") and name not in (*vars(Probe), "facts")]:
            raise TypeError(f"{cls.__name__}.{unknown[0]} is no event or setting of a probe, so nothing would use it")

    def __init__(self, context: ProbeContext) -> None:
        self.context = context
        self.done = False

    @property
    def wants_update(self) -> bool:
        """After the watched steps, `update` is called only while this is true."""
        return True

    def cannot(self, reason: str) -> None:
        self.context.tell(Unchecked(self.facts, reason))

    def batch(self) -> None:
        """A watched batch begins; in a loop that the user writes, the step before it has ended."""

    def batch_cast(self, before: object, after: object) -> None:
        """The framework has cast a training batch."""

    def op(self, op: Op) -> None:
        """One of `ops` has run in a watched forward pass."""

    def backward(self, loss: torch.Tensor) -> None:
        """A guarded model's backward pass is about to start from this tensor, given here without a scaler's factor.

        Only a single number is a loss: pipelines and gradient caches start from activations.
        """

    def gradients(self) -> None:
        """The backward pass has ended: in a traced step, or in any under a loss scaler."""

    def unscale(self) -> None:
        """The loss scaler is about to unscale the gradients."""

    def update(self, optimizer: Any) -> None:
        """The optimizer is about to change the weights."""

    def step(self) -> None:
        """A watched step has ended, whether or not the scaler skipped it."""

    def verdict(self) -> None:
        """The watched steps are over, or the run is."""

    def tick(self) -> None:
        """Any step has ended. This must take microseconds, and never wait for the device."""

    def check(self, final: bool) -> None:
        """A light check: every `check_every` steps, and at the end."""

    def interrupted(self) -> None:
        """The run is dying, or is about to be stopped. Tell what is known."""

    def close(self) -> None:
        """The probe is dropped, for whatever reason. Put back what it has changed."""
