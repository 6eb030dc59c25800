"""Shadows one forward pass of the watched steps in float32; under `compare="full"`, its backward pass too."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ...analysis.summary import PassSummary, summarize_pass
from ...compat.events import BackwardCall
from ...compat.patching import Lifetime
from ...facts import Amplification, ChangedChoice, HiddenOverflow, RoundedResult, RunningSum, Unchecked
from ...shadow.recorder import FullRecorder, Recorder
from ...trace.listeners import Pass, PassKind
from ...trace.op import Op
from ...trace.session import OLD_TORCH
from ..reasons import Reason
from .base import Need, Probe, ProbeContext


class ShadowProbe(Probe):
    """Records the first pass that it sees, and tells its faults and its figures.

    In a loop that the user writes, code before the model's call is first seen in step 2. So that step's pass is taken
    too if 16-bit ops come before the model there: a frozen encoder, a rollout, or a cast of the timesteps.
    A later step's is taken too while a difference of rounded values is exactly zero.
    """

    facts = (Amplification, HiddenOverflow, ChangedChoice, RoundedResult, RunningSum)
    needs = (Need.OPS,)
    watches = (Reason.FIRST_STEPS, Reason.EVALUATION, Reason.LONGER_INPUT, Reason.LATER_LOOK)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self.done = context.run.options.compare == "off"
        self._is_full = context.run.options.compare == "full"
        self._recorder: Recorder | None = None
        self._summaries: list[PassSummary] = []
        self._step = 0  # in which the pass under way began
        self._wants_pass = True
        self._is_on_trial = False  # this pass is dropped at the model's call, unless something has rounded by then
        self._is_undecided = False

    def pass_started(self, current: Pass) -> None:
        if self._is_undecided or (self._wants_pass and (current.saw_start or not self._summaries)):
            self._recorder = FullRecorder(current) if self._is_full else Recorder(current)
            self.follows_backward, self._step = self._recorder.follows_backward, self.context.step
            self._is_on_trial = bool(self._summaries) and not self._is_undecided

    def before_write(self, op: Op) -> None:
        if self._recorder:
            self._recorder.before_write(op)

    def after_op(self, op: Op) -> None:
        if self._recorder and self._is_on_trial and op.trains and (op.site.is_guarded or op.is_compiled):
            self._is_on_trial, self._wants_pass = False, self._recorder.shadow.ops > 1
            if not self._wants_pass:
                self.close()
        if self._recorder:
            self._recorder.after_op(op)

    def after_module(self, module: nn.Module, result: Any) -> None:
        if self._recorder:
            self._recorder.after_module(module, result)

    def after_threaded_module(self, module: nn.Module, result: Any) -> None:
        if self._recorder:
            self._recorder.after_threaded_module(module, result)

    def read_back(self, tensor: torch.Tensor) -> None:
        if self._recorder:
            self._recorder.read_back(tensor)

    def backward(self, loss: torch.Tensor, batch: object) -> None:
        if self._recorder:
            self._recorder.expect_backward(loss)

    def before_backward(self, call: BackwardCall, during: Lifetime) -> None:
        if self._recorder:
            self._recorder.before_backward(call, during)
            self.follows_backward = self._recorder.follows_backward

    def pass_ended(self, results: Sequence[torch.Tensor]) -> None:
        if self._recorder and (results or self._recorder.current.kind is PassKind.EVALUATION):
            summary = summarize_pass(self._recorder.finish(results))
            self._summaries.append(dataclasses.replace(summary, figures=summary.figures._replace(step=self._step)))
            self._wants_pass = not self._recorder.current.saw_start and len(self._summaries) < 2
            self._is_undecided = False
        self.close()

    def step(self) -> None:
        self._is_undecided = bool(self._summaries) and self._summaries[-1].is_undecided

    def free_memory(self) -> bool:
        return self._recorder is not None and self._recorder.free_memory()

    def verdict(self, blind_spots: Sequence[str]) -> None:
        self._tell_faults(self._summaries)
        if not self._summaries or OLD_TORCH in blind_spots:
            return
        last = self._summaries[-1]  # which has seen the most of its step
        self.context.tell(last.figures)
        if last.table is not None:
            self.context.tell(last.table)
        for limit in last.limits:
            self.cannot(limit)
        for limit in last.limits_of_figures:
            self.context.tell(Unchecked(("comparison",), limit))

    def interrupted(self) -> None:
        """The pass under way has no loss, so any of its results may be what went wrong."""
        recorder = self._recorder
        self.close()
        cut_short = [summarize_pass(recorder.finish(has_failed=True))] if recorder else []
        self._tell_faults([*self._summaries, *cut_short])

    def close(self) -> None:
        self._recorder, self.follows_backward = None, False

    def _tell_faults(self, summaries: Sequence[PassSummary]) -> None:
        for summary in reversed(summaries):  # a later pass has seen more of its step
            for fact in (*summary.faults, *summary.outcomes):
                if isinstance(fact, self.facts):  # a loss that is not finite has a probe of its own
                    self.context.tell(fact)
