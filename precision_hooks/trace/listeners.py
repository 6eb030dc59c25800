"""What a trace session tells, and to whom."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import nn

from ..compat.events import BackwardCall
from ..compat.patching import Lifetime
from .graph import OpGraph
from .modules import ModuleIndex
from .op import Node, Op
from .replay_backward import CompiledBackward


class PassKind(Enum):
    TRAINING = auto()  # it ends with a backward pass
    EVALUATION = auto()


class CompiledCall(NamedTuple):
    backward: CompiledBackward
    nodes: list[Node]  # of its replay


@dataclass
class Pass:
    """A stretch of ops with one graph."""

    kind: PassKind
    modules: ModuleIndex
    saw_start: bool = True  # or else it is traced only from the model's call on
    has_gaps: bool = False
    compiled: dict[int, CompiledCall] = field(default_factory=dict)  # by the number of its node in autograd's graph
    graph: OpGraph = field(default_factory=OpGraph)


class Listener:
    """Override the events that you need."""

    ops: ClassVar[Container[str] | None] = None  # those that it wants to hear of, if not all
    follows_backward = False  # it wants the ops of the backward pass too
    done = False

    def pass_started(self, current: Pass) -> None: ...

    def before_write(self, op: Op) -> None:
        """An op is about to write to one of its arguments."""

    def after_op(self, op: Op) -> None: ...

    def after_module(self, module: nn.Module, result: Any) -> None:
        """Unlike with the other events, ops of the listener's own would be traced."""

    def after_threaded_module(self, module: nn.Module, result: Any) -> None:
        """A guarded module or its replica has run on another thread, where no op is seen."""

    def read_back(self, tensor: torch.Tensor) -> None:
        """Its values are on their way to Python."""

    def after_unseen_graph(self, outputs: list[torch.Tensor]) -> None:
        """A compiled graph has run, and could not be replayed to its end."""

    def before_backward(self, call: BackwardCall, during: Lifetime) -> None: ...

    def pass_ended(self, results: Sequence[torch.Tensor]) -> None:
        """Without results, the pass has led to nothing."""

    def free_memory(self) -> bool:
        """A real op has run out of it. Returns whether any was freed."""
        return False

    def close(self) -> None:
        """The listener is being dropped, for whatever reason."""


_Listener = TypeVar("_Listener", bound=Listener)


class Listeners(Generic[_Listener]):
    """Who hears which event, in the order given. One that raises or is `done` is dropped."""

    def __init__(self, base: type[_Listener], on_error: Callable[[Sequence[_Listener], Exception], None]) -> None:
        self.all: list[_Listener] = []
        self._base, self._on_error = base, on_error
        self._by_event: dict[tuple[str, str], list[_Listener]] = {}

    def keep(self, listeners: Iterable[_Listener]) -> None:
        before, self.all, self._by_event = self.all, [each for each in listeners if not each.done], {}
        for listener in before:
            try:
                if listener not in self.all:
                    listener.close()
            except Exception as error:
                self._on_error([listener], error)

    def of(self, event: str, op: str = "") -> list[_Listener]:
        found = self._by_event.get((event, op))
        if found is None:
            found = [each for each in self.all if getattr(type(each), event) is not getattr(self._base, event)]
            found = self._by_event[event, op] = [each for each in found if not op or each.ops is None or op in each.ops]
        return found

    def send(self, event: str, *args: Any, op: str = "") -> None:
        for listener in self.of(event, op):
            try:
                getattr(listener, event)(*args)
            except Exception as error:
                listener.done = True
                self._on_error([listener], error)
            if listener.done:
                self.keep(self.all)

    def tracing_failed(self, error: Exception) -> None:
        self._on_error(self.of("after_op"), error)
