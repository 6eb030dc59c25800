"""Shadows one forward pass of the watched steps in float32; under `compare="full"`, its backward pass too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ...compat.events import BackwardCall
from ...compat.patching import Lifetime
from ...facts import Amplification, HiddenOverflow, ShadowedShare
from ...shadow.recorder import Recorder, Recording
from ...trace.listeners import Pass, PassKind
from ...trace.op import Op
from .base import Need, Probe, ProbeContext


class ShadowProbe(Probe):
    """It takes the first pass.

    In a loop that the user writes, code before the model's call is first seen in step 2. So that step's pass is taken
    instead if 16-bit ops come before the model there: a frozen encoder, or a cast of the timesteps.
    """

    facts = (Amplification, HiddenOverflow)
    needs = (Need.OPS,)
    evaluates = True

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self.done = context.run.options.compare == "off"
        self._is_full = context.run.options.compare == "full"
        self._recorder: Recorder | None = None
        self._recording: Recording | None = None
        self._wants_pass, self._is_ahead = True, False

    def pass_started(self, current: Pass) -> None:
        if self._wants_pass and (current.saw_start or self._recording is None):
            self._recorder = Recorder(current, full=self._is_full)
            self.follows_backward, self._is_ahead = self._is_full, self._recording is not None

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
        if not self._is_full:  # now, so that the shadows are gone before the gradients need room
            self.pass_ended([loss])

    def before_backward(self, call: BackwardCall, during: Lifetime) -> None:
        if self._recorder:
            self._recorder.before_backward(call, during)
            self.follows_backward = self._recorder.follows_backward

    def pass_ended(self, results: Sequence[torch.Tensor]) -> None:
        if self._recorder and (results or self._recorder.current.kind is PassKind.EVALUATION):
            self._recording, self._wants_pass = self._recorder.finish(results), not self._recorder.current.saw_start
        self.close()

    def free_memory(self) -> bool:
        return self._recorder is not None and self._recorder.free_memory()

    def verdict(self, blind_spots: Sequence[str]) -> None:
        if (recording := self._recording) is not None:
            for fact in recording.facts:
                if isinstance(fact, self.facts):  # a loss that is not finite has a probe of its own
                    self.context.tell(fact)
            if recording.shadowed is not None:
                self.context.tell(ShadowedShare(recording.shadowed))
            if recording.table is not None:
                self.context.tell(recording.table)
            for limit in recording.limits:
                self.cannot(limit)

    def close(self) -> None:
        self._recorder, self.follows_backward = None, False
