"""Where the passes of a window begin, and how many of their ops are traced."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..compat.capture import in_cuda_graph
from ..compat.tensors import untracked
from ..trace.listeners import Listeners, Pass, PassKind
from ..trace.modules import NOWHERE, ModuleIndex, users_line
from ..trace.op import Op, Phase, tensors_in
from ..trace.op_table import OpInfo
from ..trace.session import TraceSession
from .reasons import Reason

_MOST_OPS = 16_384  # in a step, from each pass's first training call on
_MOST_OPS_AHEAD = 8192  # in a pass, from each other line's call on: encoders, rollouts, loading, evaluation
_MOST_OPS_AFTER_A_CALL = 2048  # in evaluation. Metrics and decoding take fewer; what comes later is other work
_MOST_OPS_AFTER_AN_UPDATE = 1 << 15  # several for each weight of a large model. The loop may have ended by then
_OPS_FOR_REPEATS = 4096  # once a step has had this many, a line's third call of the model is left out
_TOO_MANY = "a pass had more ops than are watched"
_COMPILED_LATER = "the run began to call compiled code after its first steps, and later looks do not go into it"


class StepTrace(TraceSession):
    """Training passes. One begins with a batch or, where nobody announces those, with a training call of the model."""

    def __init__(self, modules: ModuleIndex, listeners: Listeners[Any]) -> None:
        super().__init__(modules, listeners)
        self.training_calls = self.left_out = 0
        self.saw_compiled_code = False
        self.allows_compiled_code = True
        self._has_trained = False  # in this pass
        self._resumes = False  # after the call that is left out
        self._ops_ahead = 0
        self.next_step()

    @property
    def is_tracing(self) -> bool:
        return (self.allows_compiled_code or not self.saw_compiled_code) and super().is_tracing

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
        if op.phase is not Phase.FORWARD:
            return
        self._ops += 1
        if self._has_trained:
            self._training_ops += 1
        else:
            self._ops_ahead += 1
        self._keep_to_budget()

    def before_compiled_call(self, own_frames: int) -> None:
        if self.is_forward:
            self.saw_compiled_code = True
            if not self.allows_compiled_code:
                self.note_blind_spot(_COMPILED_LATER)
        super().before_compiled_call(own_frames)

    def _model_called(self, module: nn.Module | None, trains: bool) -> None:
        has_trained = self.current is not None and self._has_trained
        is_training_call = trains and module is not None
        self.training_calls += is_training_call
        call = id(module), trains, users_line()
        if self._is_repeat(call) and not (trains and has_trained):
            self._resumes = has_trained
            self.left_out += is_training_call
            self._pause(True)
            return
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
    """One pass without gradients. A generation's later calls of the model are left out."""

    def __init__(self, modules: ModuleIndex, listeners: Listeners[Any]) -> None:
        super().__init__(modules, listeners)
        self.thread = threading.current_thread()
        self.when_spent: Callable[[], object] | None = None  # called once, when the thread has gone on to other work
        self._calls: Counter[int] = Counter()
        self._ops = self._ops_after_call = 0

    @property
    def is_in_call(self) -> bool:
        return self._outermost is not None and self.thread.is_alive()

    @property
    def has_seen_a_call(self) -> bool:
        return bool(self._calls)

    def op_ended(self, op: Op, result: Any) -> None:
        super().op_ended(op, result)
        self._ops += 1
        if self._outermost is None and not op.is_compiled and not op.site.is_guarded:
            self._ops_after_call += 1
        if self._ops > _MOST_OPS:
            self._pause(True)
            if self._outermost and self._calls.total() == 1:
                self.note_blind_spot(_TOO_MANY)
        if self._ops_after_call > _MOST_OPS_AFTER_A_CALL and self.when_spent:
            when_spent, self.when_spent = self.when_spent, None
            self._pause(True)
            self.after_this_op(when_spent)

    def _model_called(self, module: nn.Module | None, trains: bool) -> None:
        self._calls[id(module)] += 1
        self._ops_after_call = 0
        is_repeat = self._calls[id(module)] > 2 and self._ops > _OPS_FOR_REPEATS
        self._pause(self._ops > _MOST_OPS or is_repeat)

    def _model_returned(self, result: Any) -> None:
        self._pause(self._ops > _MOST_OPS)


class UpdateTrace(TraceSession):
    """The eager ops from one step to the next, less the backward pass. They get no graph and no site."""

    def __init__(self, modules: ModuleIndex, listeners: Listeners[Any]) -> None:
        super().__init__(modules, listeners)
        self._ops = 0

    def __enter__(self) -> "UpdateTrace":
        super().__enter__()
        self._tracer.update()
        return self

    @property
    def is_tracing(self) -> bool:
        is_wanted = bool(self.listeners.all) and self._ops < _MOST_OPS_AFTER_AN_UPDATE
        return is_wanted and not (self._in_backward or self.blind_spots)

    @property
    def wants_replay(self) -> bool:
        return False

    def before_update(self, optimizer: Any) -> None:
        self._ops = 0
        super().before_update(optimizer)

    def after_update(self, optimizer: Any) -> None:
        self._ops = 0
        super().after_update(optimizer)

    def op_begins(self, info: OpInfo, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op | None:
        if not self.is_tracing or in_cuda_graph():
            return None
        self._ops += 1
        op = Op(info, func, args, kwargs, NOWHERE, Phase.FORWARD, trains=torch.is_grad_enabled())
        if info.written:
            untracked(self.listeners.send, "before_write", op)
        return op

    def op_ended(self, op: Op, result: Any) -> None:
        if self.listeners.of("after_op", op.name):
            op.result, op.outputs = result, op.written or tensors_in((result,))
            untracked(lambda: self.listeners.send("after_op", op, op=op.name))


TRACES: dict[Reason, type[TraceSession]] = dict.fromkeys(Reason, StepTrace) | {
    Reason.EVALUATION: EvaluationTrace,
    Reason.AVERAGES: UpdateTrace,
}
