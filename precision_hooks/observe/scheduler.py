"""The one place that decides when a run is watched. It opens a window for a reason, and closes it again."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..compat.capture import in_cuda_graph
from ..compat.compiler import outside_dynamo
from ..compat.frames import compiled_calls
from ..compat.tensors import untracked
from ..errors import CannotCheck
from ..facts import Average, PassesWatched, PassFigures, Unchecked
from ..trace.listeners import PassKind
from ..trace.session import OLD_TORCH
from ..trace.tracer import Tracer
from ..util.memory import is_out_of_memory
from .lengths import Lengths
from .passes import StepTrace
from .probes import PROBES
from .probes.base import Monitor, Need, Probe, ProbeContext, unmet_needs
from .reasons import Reason, next_average_step, next_look
from .window import Sink, Slot, Window, facts_of

LATER_LOOKS = "later looks"  # as `not_checked` calls them
_STEPS_FOR_AVERAGES = 3  # so that "every tenth step" is seen whether a loop counts from 0 or from 1


class Scheduler:
    """At most one window follows the training passes at a time, and the monitors hear it too.

    The windows for averages and for evaluation have listeners of their own, so they can be open beside it. Another
    thread may `stop` it at any moment, so code outside the guard's shield reads `window` and `trace` only once.
    """

    def __init__(self, context: ProbeContext, sink: Sink) -> None:
        self.context = dataclasses.replace(context, tell=self._tell)
        self.latest: dict[type, Any] = {}  # of each kind of fact that the probes have told
        self.window: Window | None = None  # the one on the training passes
        self._training_slot, self._averages_slot = Slot(self._probes_failed), Slot(self._probes_failed)
        self.listeners = self._training_slot.listeners
        self._sink, self._tracer = sink, Tracer.current()
        self._averages: Window | None = None
        self._missing: dict[Need, str] = {}  # from this torch
        self.lengths = Lengths()
        self._check_every = context.run.options.check_every
        self._next_look = self._next_averages = math.inf  # steps
        self._averages_step = 0  # the latest at which that window opened, counted from the start of this process
        self._kinds_unchecked: set[object] = set()
        self._is_shadow_safe = True  # it has neither failed nor run short of memory in this run
        self._has_given_up = False  # on later looks, and said so
        self._saw_compiled_code = False  # in the first steps

    @property
    def in_first_steps(self) -> bool:
        return (window := self.window) is not None and window.reason is Reason.FIRST_STEPS

    @property
    def trace(self) -> StepTrace | None:
        trace = (window := self.window) and window.trace
        return trace if isinstance(trace, StepTrace) else None

    @property
    def is_in_pass(self) -> bool:
        """Of the first steps. Later, a call without gradients is an evaluation whether or not a window is open."""
        return self.in_first_steps and (trace := self.trace) is not None and trace.current is not None

    def unmet_needs(self) -> dict[Need, str]:
        return self._missing | unmet_needs(self.context.run)

    def note_missing(self, error: Exception, *needs: Need) -> None:
        self._missing |= dict.fromkeys(needs, f"this torch lacks a name that this needs ({error})")

    @outside_dynamo
    def send(self, event: str, *args: Any) -> None:
        """To the monitors, and to the probes of the window on the training passes. This runs at every step."""
        if self._tracer.is_placed:
            self._tracer.run_hidden(untracked, self.listeners.send, event, *args)
        else:
            untracked(self.listeners.send, event, *args)
        if self.window is None or event != "update":  # there may be hundreds of optimizers in a watched step
            self.context.inventory.clear_cache()

    # The first steps

    def start(self) -> None:
        self._tracer = Tracer.current()
        self.window = Window(Reason.FIRST_STEPS, self.context, self._sink, self._training_slot)
        self.resume_tracing()

    def models_changed(self, *, has_trained: bool) -> None:
        if self.trace:
            self.trace.modules = self.context.inventory.modules
        if self.window and self.in_first_steps and not has_trained:
            self.window.build_probes(self.unmet_needs())

    def resume_tracing(self) -> None:
        if (window := self.window) and self.in_first_steps and not window.trace and self._can_trace():
            try:
                window.resume_tracing()
            except (AttributeError, ImportError) as error:
                self.note_missing(error, Need.OPS)

    def end_first_steps(self) -> None:
        if not (self.window and self.in_first_steps):
            return
        options, trace = self.context.run.options, self.trace
        self.end_pass()
        if trace:
            self._saw_compiled_code = trace.saw_compiled_code
            if OLD_TORCH in trace.blind_spots:
                self._missing[Need.OPS] = OLD_TORCH
            self._tell(PassesWatched(trace.training_calls - trace.left_out, trace.training_calls))
        self._tell_obstacles(PROBES, self._sink)
        self._close_window()
        if not options.check_every:
            self.listeners.keep(each for each in self._monitors() if each.works_without_checks)
        elif trace:
            self._plan_averages(has_average=False)
            if options.watch_every and (self.context.run.uses_16_bits or PassFigures in self.latest):
                self._next_look = next_look(self.context.step - 1, options.watch_every)
        with self._contained():
            self._open_what_is_due()

    # Later in the run

    def end_step(self) -> None:
        """This runs at every step."""
        progress, window = self.context.progress, self.window
        progress.steps += 1
        if window is not None:
            self.resume_tracing()
            if trace := self.trace:
                trace.next_step()
            if self.in_first_steps:
                self.send("step")
                self.send("tick")
                return
        self.send("tick")
        if self._check_every and progress.steps % self._check_every == 0:
            self.send("check", False)
        coming = progress.steps_before + progress.steps + 1
        if window or self._averages or progress.wanted or coming >= self._next_look or coming >= self._next_averages:
            with self._contained():
                self._close_what_is_over()
                self._open_what_is_due()

    def end_pass(self) -> None:
        """The training pass under way, if any, has led to nothing."""
        if self.window and (trace := self.trace):
            trace.end_pass()

    def end_backward(self, results: Sequence[Any]) -> None:
        if (window := self.window) is None or (trace := self.trace) is None:
            return
        trace.end_pass(results)
        if window.reason is Reason.LATER_LOOK and not self.context.progress.wanted:
            with self._contained():
                window.suspend_tracing()  # a look is at one pass, however many a step adds up

    def model_called(self, inputs: Any) -> None:
        """In training. This runs at every call."""
        has_shadow = (window := self.window) is not None and window.reason is not Reason.NON_FINITE
        is_longer = self.lengths.is_longer(inputs, is_watched=self.in_first_steps or (has_shadow and bool(self.trace)))
        if is_longer and self.context.steps and self.context.run.uses_16_bits and not in_cuda_graph():
            with self._contained():
                self._close_window()
                if window := self._open_with_shadow(Reason.LONGER_INPUT):
                    window.last_step += bool(compiled_calls())  # inside one, no trace can begin

    def interrupt(self, *, may_wait: bool) -> None:
        """The run is dying, or is about to be stopped. Only the monitors can tell what they know without waiting."""
        if self.window and not may_wait:
            self.window.abandon()
        elif self.window:
            self.window.suspend_tracing()
        self.send("interrupted")

    def finish(self) -> None:
        """Training has ended in good order."""
        self._close_window()
        self._close_averages()
        self.send("check", True)
        last_lookers = [each for each in self._monitors() if each.looks_at_close]
        self.stop()
        self.listeners.keep(last_lookers)

    def stop(self) -> None:
        self._training_slot.end()
        self._averages_slot.end()
        self.window = self._averages = None
        self._next_look = self._next_averages = math.inf
        self.context.progress.wanted.clear()
        self._tracer.update()

    def open_evaluation(self, context: ProbeContext, sink: Sink, slot: Slot, *, saw_start: bool) -> Window:
        """On this thread. Its findings go to a queue of their own, since no ranks meet for them."""
        may_only_evaluate = not (self.context.has_trained or self.is_in_pass or self.context.run.settings.runs_loop)
        if self.window and may_only_evaluate:  # then it must not pay for the hooks that wait for its first step
            self.window.suspend_tracing()
        window = Window(Reason.EVALUATION, context, sink, slot)
        window.build_probes(self.unmet_needs())
        self._tell_obstacles((cls for cls in PROBES if Reason.EVALUATION in cls.watches), sink)
        if window.probes and not in_cuda_graph():
            with sink.protect(*facts_of(window.probes)):
                window.resume_tracing().start_pass(PassKind.EVALUATION, saw_start=saw_start)
        self.context.inventory.clear_cache()
        return window

    # Opening and closing

    @contextmanager
    def _contained(self) -> Iterator[None]:
        """Later windows open and close inside the user's step. A fault of ours there ends them, and nothing else."""
        try:
            yield
        except Exception as error:
            self._missing[Need.OPS] = "tracing has failed in this run"
            self._next_look = self._next_averages = math.inf
            self.window = self._averages = None
            self._training_slot.hooks.close()
            self._averages_slot.clear()
            self.listeners.keep(self._monitors())
            self._sink.failed([LATER_LOOKS, Average], error)

    def _close_what_is_over(self) -> None:
        step = self.context.step
        if self.window and step > self.window.last_step:
            is_still_wanted = self.window.reason in self.context.progress.wanted and step < self._next_look
            if not is_still_wanted:
                self._close_window()
        if self._averages and step > self._averages.last_step:
            self._averages.suspend_tracing()
            is_check = self.context.steps % self._check_every == 0
            if is_check or self.context.run.settings.device.type == "cpu":  # its verdict waits for the device
                self._close_averages()

    def _open_what_is_due(self) -> None:
        context = self.context
        if context.step >= self._next_look:
            self._next_look = next_look(context.step, context.run.options.watch_every)
            if self.window is None:
                self._open_with_shadow(Reason.LATER_LOOK)
        if self.window is None and context.progress.wanted:
            self._open(next(iter(context.progress.wanted)))
        if context.step >= self._next_averages:
            self._next_averages, self._averages_step = math.inf, context.steps + 1
            self._averages = self._new_window(Reason.AVERAGES, self._averages_slot)
            if self._averages:
                self._averages.last_step += _STEPS_FOR_AVERAGES - 1
        context.inventory.clear_cache()

    def _open_with_shadow(self, reason: Reason) -> Window | None:
        """A later pass gets only what the first steps have shown to be safe in this run."""
        if not self._is_shadow_safe:
            self._give_up_looks("the shadow of an earlier pass failed or ran short of memory")
            return None
        window = self._open(reason)
        if self.trace:
            self.trace.allows_compiled_code = self._saw_compiled_code
        return window

    def _open(self, reason: Reason) -> Window | None:
        self.window = self._new_window(reason, self._training_slot)
        return self.window

    def _new_window(self, reason: Reason, slot: Slot) -> Window | None:
        if Need.OPS in self._missing:
            return None
        context = dataclasses.replace(self.context, tell=lambda fact: self._tell_from(window, fact))
        window = Window(reason, context, self._sink, slot)
        window.build_probes(self.unmet_needs())
        if window.probes or reason in self.context.progress.wanted:
            window.resume_tracing()
        return window

    def _close_window(self) -> None:
        if (window := self.window) is not None:
            try:
                window.close()
            finally:
                self.window = None

    def _close_averages(self) -> None:
        if (window := self._averages) is None:
            return
        self._averages = None
        self.latest.pop(Average, None)
        window.close()
        average = self.latest.get(Average)
        if average is None or not average.has_stalled:
            self._plan_averages(has_average=average is not None)

    def _plan_averages(self, *, has_average: bool) -> None:
        """These windows go by the steps of this process, so that a resumed run is checked as early as a new one."""
        self._next_averages = self.context.steps_before + next_average_step(
            self._averages_step, has_average=has_average
        )

    def _can_trace(self) -> bool:
        return not self.unmet_needs().keys() & {Need.VALUES, Need.WATCH, Need.OPS}

    def _monitors(self) -> list[Monitor]:
        return [each for each in self.listeners.all if isinstance(each, Monitor)]

    # What the probes tell

    def _tell(self, fact: object, *, step: int | None = None) -> None:
        self.latest[type(fact)] = fact
        if isinstance(fact, PassFigures) and fact.ran_short_of_memory:
            self._is_shadow_safe = False
        elif isinstance(fact, Unchecked):
            self._kinds_unchecked.add(_kind_of(fact))
        self._sink.judge(fact, step=step)
        self.listeners.send("fact", fact)

    def _tell_obstacles(self, classes: Iterable[type[Probe]], sink: Sink) -> None:
        unmet = self.unmet_needs()
        for cls in classes:
            if reason := cls.obstacle(unmet):
                sink.judge(Unchecked(cls.facts, reason))

    def _tell_from(self, window: Window, fact: object) -> None:
        """A finding of a later window gives its step. What looks cannot check is told once."""
        if window.reason is Reason.LATER_LOOK and isinstance(fact, PassFigures) and fact.ran_short_of_memory:
            self._give_up_looks(f"memory ran short in step {window.last_step:,}")
        is_given_up = window.reason is Reason.LATER_LOOK and self._has_given_up
        if not isinstance(fact, Unchecked) or not (is_given_up or _kind_of(fact) in self._kinds_unchecked):
            self._tell(fact, step=None if window.reason is Reason.AVERAGES else window.last_step)

    def _probes_failed(self, probes: Sequence[Probe], error: Exception) -> None:
        window = self.window
        if any(Reason.LATER_LOOK in probe.watches for probe in probes):
            self._is_shadow_safe = False
        if window is None or window.reason is not Reason.LATER_LOOK or not set(probes) & set(window.probes):
            self._sink.failed(facts_of(probes), error)
        elif is_out_of_memory(error) or isinstance(error, CannotCheck):
            cause = "memory ran short" if is_out_of_memory(error) else str(error)
            self._give_up_looks(f"{cause} in step {window.last_step:,}")
        elif not self._has_given_up:
            self._next_look, self._has_given_up = math.inf, True
            self._sink.failed([LATER_LOOKS], error)

    def _give_up_looks(self, reason: str) -> None:
        if not self._has_given_up:
            self._next_look, self._has_given_up = math.inf, True
            self._tell(Unchecked((LATER_LOOKS,), f"{reason}, so no more are taken"))


def _kind_of(entry: Unchecked) -> object:
    """Its reason may hold a share or a count, which differs from pass to pass."""
    return entry.subjects, re.sub(r"\d[\d.,]*", "", entry.reason)
