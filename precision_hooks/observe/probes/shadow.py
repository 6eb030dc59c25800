"""Shadows one forward pass of the watched steps in float32; under `compare="full"`, its backward pass too."""

import torch

from ...compat.frames import compiled_calls, is_training
from ...facts import Amplification, HiddenOverflow
from ...shadow.recorder import Recorder, Recording
from ...trace.tracer import Op
from .base import Need, Probe, ProbeContext

_MOST_OPS = 16_384
_MOST_OPS_AHEAD = 8192  # before the training forward pass: encoders, but also evaluation and generation


class ShadowProbe(Probe):
    """It takes the first pass. In a loop that the user writes, that is seen only from the model's call on, so it takes
    the next one instead if 16-bit ops come before the model there: a frozen encoder, or a cast of the timesteps.
    """

    facts = (Amplification, HiddenOverflow)
    needs = (Need.OPS,)

    def __init__(self, context: ProbeContext) -> None:
        super().__init__(context)
        self.done = context.run.options.compare == "off"
        self._is_full = context.run.options.compare == "full"
        self._recorder: Recorder | None = None
        self._recording: Recording | None = None
        self._wants_pass = True
        self._saw_start = self._in_model = self._was_cut = False
        self._ops = 0

    def batch(self) -> None:
        if self._wants_pass and self._recorder is None:
            self._begin(saw_start=True)

    def op(self, op: Op) -> None:
        if self._recorder is None and self._wants_pass and self._recording is None:
            self._begin(saw_start=False).after_op(op)
        if self._recorder is None or self._in_model:
            return
        if not self._saw_start or (is_training() and (self.context.site().module or compiled_calls())):
            self._in_model = True
            if self._recording is not None and len(self._recorder.shadow.nodes) <= 1:
                self._recorder.close(inside_op=True)
                self._recorder, self._wants_pass = None, False
            elif self._ops > _MOST_OPS_AHEAD:  # it had stopped listening
                self._ops = len(self._recorder.shadow.nodes)
                self._recorder.listen(True)

    def backward(self, loss: torch.Tensor) -> None:
        if not self._is_full:
            self._finish(loss)

    def gradients(self) -> None:
        self._finish(None)

    def step(self) -> None:
        self.close()

    def verdict(self) -> None:
        self.close()
        if (recording := self._recording) is not None:
            for fact in recording.facts:
                if isinstance(fact, self.facts):  # a loss that is not finite has a probe of its own
                    self.context.tell(fact)
            if recording.table is not None:
                self.context.tell(recording.table)
            for limit in recording.limits:
                self.cannot(limit)
            if self._was_cut:
                self.cannot("a step had more ops than are watched")

    def close(self) -> None:
        if self._recorder is not None:
            self._recorder.close()
        self._recorder = None

    def _begin(self, *, saw_start: bool) -> Recorder:
        self._recorder = Recorder(self.context.modules, full=self._is_full)
        self._recorder.on_op = self._count
        self._saw_start, self._in_model, self._ops = saw_start, False, 0
        self._recorder.start(saw_compiled_code=self.context.compiled, inside_op=not saw_start)
        return self._recorder

    def _count(self) -> bool:
        self._ops += 1
        is_within = self._ops <= _MOST_OPS_AHEAD or (self._in_model and (self._is_full or self._ops <= _MOST_OPS))
        if not is_within and self._recorder is not None:
            self._was_cut |= self._in_model and bool(self._recorder.shadow.nodes)
            self._recorder.listen(False)
        return is_within

    def _finish(self, loss: torch.Tensor | None) -> None:
        if (recorder := self._recorder) is not None:
            self._recorder, self._wants_pass = None, not self._saw_start
            self._recording = recorder.finish(loss)
