"""The probes of one run: which of them it can have, and who hears which event."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from typing import Any, Protocol

from ..facts import Run, Unchecked
from .probes import PROBES
from .probes.base import Need, Probe, ProbeContext


class Sink(Protocol):
    """The queue of findings, as probes see it."""

    def rules_for(self, subjects: Iterable[type]) -> list[str]: ...

    def protect(self, *subjects: type) -> AbstractContextManager[None]: ...

    def failed(self, subjects: Iterable[type], error: Exception) -> None: ...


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
    if run.traits.has_own_scaler:
        unmet[Need.SCALER] = f"{engine} scales and clips by itself"
    return unmet


class ProbeSet:
    def __init__(self, context: ProbeContext, sink: Sink) -> None:
        self.probes: list[Probe] = []
        self._context, self._sink = context, sink
        self._listeners: dict[tuple[str, str], list[Probe]] = {}
        self._left_out: dict[str, list[type]] = {}

    def create(self, unmet: Mapping[Need, str]) -> None:
        probes, self._left_out = [], {}
        for cls in PROBES:
            needs = (Need.VALUES, *(() if cls.is_light else (Need.WATCH,)), *cls.needs)
            if reason := next((unmet[need] for need in needs if need in unmet), None):
                self._left_out.setdefault(reason, []).extend(cls.facts)
            elif cls.always_runs or self._sink.rules_for(cls.facts):
                try:
                    probes.append(cls(self._context))
                except Exception as error:
                    self._sink.failed(cls.facts, error)
        self.keep(probes)

    def tell_limits(self, hidden_ops: str | None) -> None:
        for reason, facts in self._left_out.items():
            self._context.tell(Unchecked(tuple(facts), reason))
        if hidden_ops:
            facts = [fact for probe in self.probes if Need.OPS in probe.needs for fact in probe.facts]
            self._context.tell(Unchecked(tuple(facts), hidden_ops))

    def keep(self, probes: Iterable[Probe]) -> None:
        before, self.probes, self._listeners = self.probes, [probe for probe in probes if not probe.done], {}
        for probe in before:
            if probe not in self.probes:
                try:
                    probe.close()
                except Exception as error:
                    self._sink.failed(probe.facts, error)

    def listening(self, event: str, op: str = "") -> list[Probe]:
        if (found := self._listeners.get((event, op))) is None:
            answering = (p for p in self.probes if getattr(type(p), event) is not getattr(Probe, event))
            found = self._listeners[event, op] = [p for p in answering if not op or p.ops is None or op in p.ops]
        return found

    def send(self, event: str, *args: Any, op: str = "") -> None:
        for probe in self.listening(event, op):
            try:
                getattr(probe, event)(*args)
            except Exception as error:
                probe.done = True
                self._sink.failed(probe.facts, error)
            if probe.done:
                self.keep(self.probes)
