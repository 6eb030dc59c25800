"""What a probe can see, what it may need, and the events that it can answer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

import torch
from torch import nn

from ...facts import Run, Settings, Traits, Unchecked
from ...report import Finding
from ...trace.listeners import Listener
from ..model.inventory import Inventory
from ..model.ownership import Ownership
from ..optimizer.trials import Simulations
from ..reasons import Reason


class Host:
    """A framework, as its adapter shows it. The defaults are those of a loop without one."""

    def settings(self) -> Settings:
        raise NotImplementedError

    def scaler(self) -> Any:
        """Any other is found when it first scales."""

    def autocast(self) -> str:
        """A short description of the framework's autocast, which stays the same as long as that does."""
        return "the loop's own"

    def other_modules(self) -> Mapping[str, nn.Module]:
        """Modules that callbacks hold, by label."""
        return {}

    def sharded(self, module: nn.Module) -> None:
        """FSDP has made it a unit, and the guard's options may have added a float32 one."""

    def log(self, findings: Mapping[Finding, str], step: int) -> None:
        """Pass findings, with their texts, on to the framework's loggers."""

    def log_metrics(self, values: Mapping[str, float], step: int) -> None:
        """Pass points of the run's curves on to the framework's loggers."""


class Need(Enum):
    """A probe whose needs a run does not meet is left out, and its rules go in `not_checked`."""

    VALUES = auto()  # of tensors, read in mid-step
    WATCH = auto()  # the watched steps
    BACKWARD = auto()  # to hear of backward passes
    OPS = auto()
    GRADIENTS = auto()
    WHOLE_WEIGHTS = auto()  # in their own shapes


def unmet_needs(run: Run) -> dict[Need, str]:
    """What the device, the options and the engine rule out, and why."""
    unmet, engine = {}, run.engine.name if run.engine else ""
    if (device := run.settings.device.type) in ("xla", "hpu"):
        unmet[Need.VALUES] = f"on {device}, reading a value would split the graph"
    if not run.options.watch_steps:
        unmet[Need.WATCH] = "watch_steps is 0, so no step was watched"
    if run.traits.flattens_weights:
        unmet[Need.WHOLE_WEIGHTS] = "the weights are flattened, and cannot be paired with a copy"
    if run.traits.hides_gradients:
        unmet[Need.GRADIENTS] = f"{engine} hides the gradients"
    return unmet


@dataclass
class Progress:
    """How far training has come."""

    steps: int = 0
    steps_before: int = 0  # a resume
    has_resumed: bool = False
    scaler: Any = None
    wanted: set[Reason] = field(default_factory=set)  # a monitor puts one here for as long as it wants steps traced


@dataclass
class ProbeContext:
    """What a probe can see. One that has something for the others tells it as a fact."""

    get_run: Callable[[], Run]
    inventory: Inventory
    ownership: Ownership
    simulations: Simulations
    host: Host
    tell: Callable[[object], None]
    is_listed_op: Callable[[], bool]  # whether the op lists have cast the op that is running
    progress: Progress = field(default_factory=Progress)

    def for_evaluation(self, tell: Callable[[object], None]) -> "ProbeContext":
        """An evaluation pass is judged by itself, whatever the training around it has done."""
        return replace(self, tell=tell, progress=Progress())

    @property
    def run(self) -> Run:
        return self.get_run()

    @property
    def steps(self) -> int:
        """How many this process has taken."""
        return self.progress.steps

    @property
    def steps_before(self) -> int:
        return self.progress.steps_before

    @property
    def step(self) -> int:
        """The number of the step that is under way, as messages give it."""
        return self.progress.steps_before + self.progress.steps + 1

    @property
    def scaler(self) -> Any:
        return self.progress.scaler

    @property
    def has_trained(self) -> bool:
        return self.progress.steps > 0 or self.ownership.saw_backward


class EngineLimit(NamedTuple):
    """What a probe misses under some engines. It tells this where a run could suffer from it."""

    under: Callable[[Traits], bool]
    reason: str


class Probe(Listener):
    """Turns the events of one window into facts: those of its trace session, and those below.

    Each window builds its own. If one raises, its rules go in `not_checked`.
    """

    facts: ClassVar[tuple[type, ...]]  # the kinds that it tells
    watches: ClassVar[tuple[Reason, ...]] = (Reason.FIRST_STEPS,)  # the windows that build one
    needs: ClassVar[tuple[Need, ...]] = ()
    gap: ClassVar[EngineLimit | None] = None
    always_runs: ClassVar[bool] = False  # it is needed even if its rules are off

    def __init_subclass__(cls) -> None:
        known = (*dir(cls.__base__), "facts")
        unknown = [name for name in vars(cls) if not name.startswith("_") and name not in known]
        if unknown and cls.__module__ != __name__:
            raise TypeError(f"{cls.__name__}.{unknown[0]} is no event or setting of a probe, so nothing would use it")

    def __init__(self, context: ProbeContext) -> None:
        self.context = context

    @classmethod
    def obstacle(cls, unmet: Mapping[Need, str]) -> str | None:
        """Why it cannot run, if it cannot."""
        needs = (Need.VALUES, *(() if issubclass(cls, Monitor) else (Need.WATCH,)), *cls.needs)
        return next((unmet[need] for need in needs if need in unmet), None)

    def cannot(self, reason: str) -> None:
        self.context.tell(Unchecked(self.facts, reason))

    def fact(self, fact: object) -> None:
        """A probe has told this."""

    def batch_cast(self, before: object, after: object) -> None:
        """The framework has cast a training batch."""

    def backward(self, loss: torch.Tensor, batch: object) -> None:
        """A guarded model's backward pass is about to start from this tensor, given here without a scaler's factor.

        Only a single number is a loss: pipelines and gradient caches start from activations. `batch` is the
        latest, if the framework shows it.
        """

    def gradients(self) -> None:
        """The backward pass has ended: in a traced step, or in any under a loss scaler."""

    def unscale(self) -> None:
        """The loss scaler is about to unscale the gradients."""

    def update(self, optimizer: Any) -> None:
        """The optimizer is about to change the weights."""

    def engine_step(self, was_skipped: bool) -> None:
        """An engine with an overflow flag of its own has taken a step."""

    def step(self) -> None:
        """One of the first steps has ended, whether or not the scaler skipped it."""

    def verdict(self, blind_spots: Sequence[str]) -> None:
        """The window that built it is closing. `blind_spots` say why some ops were not seen."""

    def tick(self) -> None:
        """Any step has ended. This must take microseconds, and never wait for the device."""

    def check(self, final: bool) -> None:
        """A light check: every `check_every` steps, and at the end."""

    def interrupted(self) -> None:
        """The run is dying, or is about to be stopped. Tell what is known. A monitor must not wait for the device."""


class Monitor(Probe):
    """A probe that the first steps build, and that stays for the whole run, or until it is `done`.

    It hears the trace of every later window on the training passes too.
    """

    works_without_checks: ClassVar[bool] = False  # it stays even if `check_every` is 0
    looks_at_close: ClassVar[bool] = False  # it gets one more check if the guard closes after training has ended
