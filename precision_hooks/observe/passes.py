"""Where passes begin, and how many of their ops are traced."""

from collections import Counter
from typing import Any

from torch import nn

from ..trace.listeners import Listeners, Pass, PassKind
from ..trace.modules import ModuleIndex, users_line
from ..trace.op import Op, Phase
from ..trace.session import TraceSession

_MOST_OPS = 16_384  # in a step, from each pass's first training call on
_MOST_OPS_AHEAD = 8192  # in a pass, from each other line's call on: encoders, rollouts, loading, evaluation
_OPS_FOR_REPEATS = 4096  # once a step has had this many, a line's third call of the model is left out
_TOO_MANY = "a pass had more ops than are watched"


class StepTrace(TraceSession):
    """A pass begins with a batch or, where nobody announces those, with a training call of the model."""

    def __init__(self, modules: ModuleIndex, listeners: Listeners[Any]) -> None:
        super().__init__(modules, listeners)
        self._has_trained = self._resumes = False  # in this pass; after the call that is left out
        self._ops_ahead = 0
        self.training_calls = self.left_out = 0
        self.next_step()

    def next_step(self) -> None:
        self.end_pass()
        self._calls: Counter[object] = Counter()
        self._ops = self._training_ops = 0

    def batch_begins(self) -> None:
        if not self._is_repeat("batch"):
            self.start_pass(PassKind.TRAINING)

    def start_pass(self, kind: PassKind, *, saw_start: bool = True) -> Pass:
        self._has_trained, self._ops_ahead = False, 0
        return super().start_pass(kind, saw_start=saw_start)

    def op_ended(self, op: Op, result: Any) -> None:
        super().op_ended(op, result)
        if op.phase is Phase.FORWARD:
            self._ops += 1
            self._training_ops += self._has_trained
            self._ops_ahead += not self._has_trained
            self._keep_to_budget()

    def _model_called(self, module: nn.Module | None, trains: bool) -> None:
        has_trained = self.current is not None and self._has_trained
        self.training_calls += trains and module is not None
        if self._is_repeat(call := (id(module), trains, users_line())) and not (trains and has_trained):
            self._resumes, self.left_out = has_trained, self.left_out + (trains and module is not None)
            return self._pause(True)
        if self._calls[call] == 1 and self._ops < _MOST_OPS + _MOST_OPS_AHEAD:  # as when a rollout is scored
            self._ops_ahead = 0
        if self.current is None and trains:
            self.start_pass(PassKind.TRAINING, saw_start=False)
        self._has_trained |= trains
        self._pause(False)
        self._keep_to_budget()

    def _model_returned(self, result: Any) -> None:
        if self._resumes:
            self._resumes = False
            self._pause(False)

    def _is_repeat(self, call: object) -> bool:
        self._calls[call] += 1
        return self._calls[call] > 2 and self._ops > _OPS_FOR_REPEATS

    def _keep_to_budget(self) -> None:
        if self._has_trained and self._training_ops > _MOST_OPS:
            self.note_blind_spot(_TOO_MANY)
            self._pause(True)
        elif not self._has_trained and self._ops_ahead > _MOST_OPS_AHEAD:
            self._pause(True)


class EvaluationTrace(TraceSession):
    """One pass. It leaves out a generation's later calls of the model, and ends its tracing at the budget."""

    def __init__(self, modules: ModuleIndex, listeners: Listeners[Any]) -> None:
        super().__init__(modules, listeners)
        self._calls: Counter[int] = Counter()
        self.ops = 0

    def op_ended(self, op: Op, result: Any) -> None:
        super().op_ended(op, result)
        self.ops += 1
        if self.ops > _MOST_OPS:
            self._pause(True)
            if self._outermost and self._calls.total() == 1:
                self.note_blind_spot(_TOO_MANY)

    def _model_called(self, module: nn.Module | None, trains: bool) -> None:
        self._calls[id(module)] += 1
        self._pause(self.ops > _MOST_OPS or (self._calls[id(module)] > 2 and self.ops > _OPS_FOR_REPEATS))

    def _model_returned(self, result: Any) -> None:
        self._pause(self.ops > _MOST_OPS)
