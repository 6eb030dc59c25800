"""Shadows one forward pass of the watched steps in float32; under `compare="full"`, its backward pass too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ...compat.events import BackwardCall
from ...compat.patching import Lifetime
from ...facts import Amplification, ChangedChoice, HiddenOverflow, RoundedResult, RunningSum, ShadowedShare
from ...shadow.recorder import Recorder, Recording
from ...trace.listeners import Pass, PassKind
from ...trace.op import Op
from ...trace.session import OLD_TORCH
from .base import Need, Probe, ProbeContext


class ShadowProbe(Probe):
    """It takes the first pass.

    In a loop that the user writes, code before the model's call is first seen in step 2. So that step's pass is taken
    instead if 16-bit ops come before the model there: a frozen encoder, a rollout, or a cast of the timesteps.
    A later step's is taken too while a difference of rounded values is exactly zero.
    """

    facts = (Amplification, HiddenOverflow, ChangedChoice, RoundedResult, RunningSum)
    needs = (Need.OPS,)
    evaluates = depends_on_length = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self.done = context.run.options.compare == "off"
        self._is_full = context.run.options.compare == "full"
        self._recorder: Recorder | None = None
        self._recordings: list[Recording] = []
        self._wants_pass, self._is_ahead, self._is_undecided = True, False, False

    def pass_started(self, current: Pass) -> None:
        if self._is_undecided or (self._wants_pass and (current.saw_start or not self._recordings)):
            self._recorder = Recorder(current, full=self._is_full)
            self.follows_backward, self._is_ahead = self._is_full, bool(self._recordings) and not self._is_undecided

    def before_write(self, op: Op) -> None:
        if self._recorder:
            self._recorder.before_write(op)

    def after_op(self, op: Op) -> None:
        if self._recorder and self._is_ahead and op.trains and (op.site.is_guarded or op.is_compiled):
            self._is_ahead, self._wants_pass = False, self._recorder.shadow.ops > 1
            if not self._wants_pass:
                self.close()
        if self._recorder:
            self._recorder.after_op(op)

    def after_module(self, module: nn.Module, result: Any) -> None:
        if self._recorder:
            self._recorder.after_module(module, result)

    def read_back(self, tensor: torch.Tensor) -> None:
        if self._recorder:
            self._recorder.read_back(tensor)

    def backward(self, loss: torch.Tensor, batch: object) -> None:
        if self._recorder and not self._is_full:
            self._recorder.expect_backward(loss)

    def before_backward(self, call: BackwardCall, during: Lifetime) -> None:
        if self._recorder:
            self._recorder.before_backward(call, during)
            self.follows_backward = self._recorder.follows_backward

    def pass_ended(self, results: Sequence[torch.Tensor]) -> None:
        if self._recorder and (results or self._recorder.current.kind is PassKind.EVALUATION):
            self._recordings.append(self._recorder.finish(results))
            self._wants_pass, self._is_undecided = (
                not self._recorder.current.saw_start and len(self._recordings) < 2,
                False,
            )
        self.close()

    def step(self) -> None:
        self._is_undecided = any(recording.is_undecided for recording in self._recordings[-1:])

    def free_memory(self) -> bool:
        return self._recorder is not None and self._recorder.free_memory()

    def verdict(self, blind_spots: Sequence[str]) -> None:
        for fact in (fact for each in reversed(self._recordings) for fact in (*each.faults, *each.outcomes)):
            if isinstance(fact, self.facts):  # a loss that is not finite has a probe of its own
                self.context.tell(fact)
        for recording in () if OLD_TORCH in blind_spots else self._recordings[-1:]:
            if recording.shadowed is not None:
                self.context.tell(ShadowedShare(recording.shadowed))
            if recording.table is not None:
                self.context.tell(recording.table)
            for limit in recording.limits:
                self.cannot(limit)

    def close(self) -> None:
        self._recorder, self.follows_backward = None, False
