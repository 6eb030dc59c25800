"""A stretch of the run that is watched for one reason, by probes of its own."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from ..compat.patching import Lifetime
from ..compat.tensors import untracked
from ..facts import Unchecked
from ..trace.listeners import Listeners
from ..trace.session import TraceSession
from .passes import TRACES
from .probes import PROBES
from .probes.base import Monitor, Need, Probe, ProbeContext
from .reasons import Reason

_MOST_BLIND_SPOTS = 3  # that are told for one window. The rest are mostly the same cause in other words


class Sink(Protocol):
    """A queue of findings, as observers see it."""

    def judge(self, fact: object, *, step: int | None = None) -> None: ...

    def rules_for(self, subjects: Iterable[type]) -> list[str]: ...

    def protect(self, *subjects: type | str) -> AbstractContextManager[None]: ...

    def failed(self, subjects: Iterable[type | str], error: Exception) -> None: ...


class Slot:
    """Where one window at a time can be open. It outlasts them, so a Ctrl-C can leave no hook without an owner."""

    def __init__(self, on_error: Callable[[Sequence[Probe], Exception], None]) -> None:
        self.on_error = on_error
        self.listeners = Listeners(Probe, on_error)
        self.hooks = Lifetime()
        self.has_ended = False

    def end(self) -> None:
        """For good. Any thread may do that, even while another opens a window."""
        self.has_ended = True
        self.clear()

    def clear(self) -> None:
        self.hooks.close()
        self.listeners.keep([])


class Window:
    """Its probes join the slot's listeners, where there may be monitors already, and leave them when it closes."""

    def __init__(self, reason: Reason, context: ProbeContext, sink: Sink, slot: Slot) -> None:
        self.reason, self.listeners, self.while_tracing = reason, slot.listeners, slot.hooks
        self.probes: list[Probe] = []
        self.trace: TraceSession | None = None
        self.last_step = context.step  # it closes when this one has ended
        self._context, self._sink, self._slot = context, sink, slot
        self._blind_spots: list[str] = []

    def build_probes(self, unmet: Mapping[Need, str]) -> None:
        """In the place of any that it has."""
        others = [probe for probe in self.listeners.all if probe not in self.probes]
        self.probes = []
        for cls in PROBES:
            is_wanted = self.reason in cls.watches and (cls.always_runs or self._sink.rules_for(cls.facts))
            if is_wanted and not cls.obstacle(unmet):
                with self._sink.protect(*cls.facts):
                    self.probes.append(cls(self._context))
        self.listeners.keep([*others, *self.probes])

    @property
    def live_probes(self) -> list[Probe]:
        return [probe for probe in self.probes if probe in self.listeners.all]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def resume_tracing(self) -> TraceSession:
        """On this thread. Raises if this torch lacks a name that tracing needs."""
        if (trace := self.trace) is None:
            trace = TRACES[self.reason](self._context.inventory.modules, self.listeners)
            self.while_tracing.on_close(trace.close)
            self.trace = trace.__enter__()
            if self._slot.has_ended:
                self.suspend_tracing()
        return trace

    def suspend_tracing(self) -> None:
        """Take the mode and the hooks off. The probes keep what they know."""
        if (trace := self.trace) is not None:
            self._blind_spots += [reason for reason in trace.blind_spots if reason not in self._blind_spots]
        self.trace = None
        self.while_tracing.close()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def close(self, results: Sequence[torch.Tensor] = ()) -> None:
        """End its pass, and get each probe's verdict. Monitors go on."""
        try:
            if self.trace is not None:
                self.trace.end_pass(results)
        finally:
            self.suspend_tracing()
        facts_from_ops = tuple(facts_of(probe for probe in self.live_probes if Need.OPS in probe.needs))
        for reason in self._blind_spots[:_MOST_BLIND_SPOTS]:
            self._context.tell(Unchecked(facts_from_ops, reason))
        self.send(lambda probe: probe.verdict(self._blind_spots))
        self.abandon()

    def send(self, event: Callable[[Probe], object]) -> None:
        """To its own probes alone."""
        for probe in self.live_probes:
            try:
                untracked(event, probe)
            except Exception as error:
                probe.done = True
                self._slot.on_error([probe], error)
        self._context.inventory.clear_cache()

    def abandon(self) -> None:
        """Without a verdict."""
        self.suspend_tracing()
        ending = [probe for probe in self.probes if not isinstance(probe, Monitor)]
        self.listeners.keep(probe for probe in self.listeners.all if probe not in ending)
        self.probes = []


def facts_of(probes: Iterable[Probe]) -> list[type]:
    return [fact for probe in probes for fact in probe.facts]
