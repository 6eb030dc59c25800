"""Hears each outermost call of a guarded model, on any thread, and tells training from evaluation."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ..compat.calls import COMPILED_CALLS, SUITS_COMPILE, compiled_result
from ..compat.capture import is_capturing
from ..compat.compiler import outside_dynamo
from ..compat.events import in_backward
from ..compat.frames import compiled_calls, records_gradients
from ..compat.patching import Lifetime
from ..compat.taps import tap
from ..compat.walk import Place, is_replica, wrappers
from ..errors import PrecisionWarning
from ..facts import BadOutput, Unchecked
from ..trace.session import OLD_TORCH
from .evaluation import Evaluation
from .probes.base import Need
from .scheduler import Scheduler
from .window import Sink

_MOST_CHILDREN = 12  # a model with more is a list of layers, which nobody calls from outside


class _Thread(threading.local):
    is_in_module = False  # inside a call through a tap
    is_in_compiled_function = False


class ModelCalls:
    def __init__(self, scheduler: Scheduler, evaluation: Evaluation, sink: Sink) -> None:
        self._scheduler, self._evaluation, self._sink = scheduler, evaluation, sink
        self._context = scheduler.context
        self._runs_loop = scheduler.context.run.settings.runs_loop
        self._taps = Lifetime()
        self._until_training = self._taps.child()
        self._hears_compiled_calls = False
        self._thread, self._training_thread = _Thread(), threading.get_ident()

    def models_changed(self) -> None:
        self._taps.close()
        self._evaluation.end_pass()
        self._training_thread, self._until_training = threading.get_ident(), self._taps.child()
        if Need.VALUES in self._scheduler.unmet_needs():
            return
        for paths in self._context.inventory.paths.values():
            for module in _entrances(paths):
                tap(self._taps, module, self._around_call)
        if not self._runs_loop:
            with suppress(AttributeError):  # a trace session will say so
                self._until_training.listen(COMPILED_CALLS, self)
                self._hears_compiled_calls = True

    def close(self) -> None:
        self._taps.close()
        self._evaluation.close()

    def _give_up(self) -> None:
        """The passes that a framework announces are still watched."""
        self._taps.close()
        self._evaluation.stop()

    def _around_call(self, module: nn.Module, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """This runs at every call, also in training, and perhaps under dynamo."""
        thread = self._thread
        if thread.is_in_module or thread.is_in_compiled_function:
            return proceed(*args, **kwargs)
        evaluates = self._before_call(module, (*args, *kwargs.values()))
        try:
            thread.is_in_module = True
            result = proceed(*args, **kwargs)
        finally:
            thread.is_in_module = False
        if evaluates:
            self._evaluation.call_returned(module, result)
        return result

    def before_compiled_call(self, own_frames: int) -> None:
        """A compiled function may hold the model's call. In a run that trains, hearing those would cost too much."""
        thread = self._thread
        if self._context.has_trained:
            self._until_training.close()
        elif not SUITS_COMPILE:
            if not records_gradients():
                self._sink.judge(Unchecked(("evaluation",), OLD_TORCH))
                self._give_up()
                self._scheduler.resume_tracing()
        elif not (thread.is_in_module or thread.is_in_compiled_function) and compiled_calls() <= own_frames:
            thread.is_in_compiled_function = self._before_call(None, ())

    def after_compiled_call(self) -> None:
        if self._thread.is_in_compiled_function and compiled_calls() <= 1:
            self._thread.is_in_compiled_function = False
            self._evaluation.call_returned(None, compiled_result())

    @outside_dynamo
    def _before_call(self, module: nn.Module | None, inputs: Any) -> bool:
        """Returns whether the call is part of an evaluation."""
        is_training_thread = threading.get_ident() == self._training_thread
        if is_training_thread and self._is_usual_training_call(inputs):
            self._context.ownership.caller = self._training_thread
            return False
        if is_capturing():
            return False
        evaluates = self._evaluation.is_announced or not self._trains(is_training_thread)
        try:
            if not evaluates:
                if is_training_thread:
                    self._before_training(inputs)
            elif module is None or not is_replica(module):  # the replicas of one call are no passes of their own
                self._evaluation.call_begins(id(module), inputs)
        except PrecisionWarning:
            raise
        except Exception as error:
            self._sink.failed([BadOutput], error)
            self._give_up()
        return evaluates

    def _is_usual_training_call(self, inputs: Any) -> bool:
        """As nearly all are: after the first steps, with shapes that have been seen, and after no evaluation."""
        if self._scheduler.window or self._evaluation.is_under_way or self._hears_compiled_calls:
            return False
        return torch.is_grad_enabled() and self._scheduler.lengths.is_known(inputs)

    def _trains(self, is_training_thread: bool) -> bool:
        """A call without gradients may be part of a training pass, as a teacher's is."""
        if records_gradients() or self._runs_loop or in_backward():
            return True
        return is_training_thread and self._scheduler.is_in_pass

    def _before_training(self, inputs: Any) -> None:
        if self._evaluation.is_under_way:
            self._evaluation.training_resumes()
        if self._hears_compiled_calls and self._context.has_trained:
            self._hears_compiled_calls = False
            self._until_training.close()
        self._scheduler.model_called(inputs)


def _entrances(paths: list[Place]) -> Iterator[nn.Module]:
    """The modules that code outside the model calls, or its own methods do, such as `generate` and `decode`."""
    outer = list(wrappers(paths[0].module))
    yield from outer
    children = list(outer[-1].children())
    if len(children) <= _MOST_CHILDREN:
        yield from children
    yield from (place.module for place in paths if hasattr(type(place.module), "generate"))
