"""Watches evaluation and inference: the first passes as closely as a training step, and later ones by their outputs."""

import dataclasses
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from ..compat.calls import COMPILED_CALLS, SUITS_COMPILE, compiled_result
from ..compat.capture import in_cuda_graph, is_capturing
from ..compat.compiler import outside_dynamo
from ..compat.events import BACKWARD, in_backward
from ..compat.frames import compiled_calls, records_gradients
from ..compat.patching import Lifetime
from ..compat.taps import tap
from ..compat.tensors import plain, untracked
from ..compat.walk import Place, wrappers
from ..errors import PrecisionWarning
from ..facts import BadOutput, Matmuls, MatmulWork, RunningSum, ShadowedShare, Unchecked
from ..trace.listeners import Listeners, PassKind
from ..trace.session import OLD_TORCH
from .finite import non_finite
from .lengths import Lengths
from .origins import forward_origin
from .outputs import OutputFlags, first_outputs
from .passes import EvaluationTrace
from .probes import PROBES
from .probes.base import Need, Probe, unmet_needs
from .probes.rounding import InputProbe
from .watcher import Sink, Watcher

_MOST_PASSES = 24  # that are watched, in all
_MOST_CHILDREN = 12
_CALLS_IN_A_PASS = 2  # where nobody says when one begins: so the code before the second call is seen
_IN_COMPILED_CALL = 2


class _Thread(threading.local):
    depth = 0  # 1 inside a call through a tap


class EvaluationWatcher:
    """A framework says where a pass begins and ends. Elsewhere a call without gradients begins one."""

    def __init__(self, training: Watcher, sink: Sink, publish: Callable[[BadOutput | None], None]) -> None:
        """`publish` tells what the sink has got. With a bad output, it stops the run."""
        self.passes = 0
        self._training, self._sink, self._publish = training, sink, publish
        self._context = dataclasses.replace(training.context, tell=self._tell)
        self._probes = Listeners(Probe, self._failed)
        self._casts = 0  # of batches
        self._taps, self._pass_hooks = Lifetime(), Lifetime()
        self._until_training = self._taps.child()
        self._thread, self._home = _Thread(), threading.get_ident()
        self._trace: EvaluationTrace | None = None
        self._watched: set[object] = set()  # a framework's keys, and the ids of modules
        self._calls: Counter[int] = Counter()  # in the watched pass
        self._flags: OutputFlags | None = OutputFlags()  # None once a bad output has been told
        self._case: BadOutput | None = None  # its origin is sought in the next pass
        self._matmuls: Matmuls | None = None
        self._sums: list[RunningSum] = []
        self._passes_before = 0  # this series of them
        self._lengths, self._runs_loop = Lengths(), training.context.run.settings.runs_loop
        self._is_announced = False  # the framework has said that a pass is under way

    def models_changed(self) -> None:
        self._taps.close()
        self._home, self._until_training = threading.get_ident(), self._taps.child()
        if Need.VALUES not in unmet_needs(self._context.run):
            for paths in self._context.inventory.paths.values():
                for module in _entrances(paths):
                    tap(self._taps, module, self._around_call)
            if not self._context.run.settings.runs_loop:
                with suppress(AttributeError):  # a trace session will say so
                    self._until_training.listen(COMPILED_CALLS, self)

    def stop(self) -> None:
        self._taps.close()
        self._pass_hooks.close()
        self._probes.keep([])
        self._trace, self._flags, self._is_announced = None, None, False

    def finish(self) -> None:
        """Evaluation has ended, for now."""
        self._end_pass()
        self._end_series()
        self._read_flags(wait=True)
        self._tell_case()
        if self._matmuls and not self._training.has_trained:  # beside training, another precision may be meant
            self._sink.judge(self._matmuls)
        self._matmuls = None

    # Events from the framework

    def batch_cast(self, before: object, after: object) -> None:
        self._casts += 1
        if self._casts <= 2 and not InputProbe.obstacle(unmet_needs(self._context.run)):
            with self._sink.protect(*InputProbe.facts):
                untracked(InputProbe(self._context).batch_cast, before, after)

    def pass_begins(self, key: object) -> None:
        """The first pass with each key is watched."""
        if self._trace:
            self._end_pass()
        self._training.pause()
        self._is_announced, self.passes = True, self.passes + 1
        if key not in self._watched or self._case:
            self._watch(key, saw_start=True)

    def pass_ends(self, result: object) -> None:
        self._note_outputs(None, result)
        self._is_announced = False
        if self._trace:
            self._end_pass(first_outputs(result))

    # Calls of the model

    def _around_call(self, module: nn.Module, proceed: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """This runs at every call, also in training, and perhaps under dynamo."""
        thread = self._thread
        if thread.depth:
            return proceed(*args, **kwargs)
        trains = self._before_call(module, (*args, *kwargs.values()))
        try:
            thread.depth = 1
            result = proceed(*args, **kwargs)
        finally:
            thread.depth = 0
        if not trains:
            self._note_outputs(module, result)
        return result

    def before_compiled_call(self, own_frames: int) -> None:
        """A compiled function may hold the model's call. In a run that trains, this would cost too much."""
        if self._training.has_trained:
            self._until_training.close()
        elif not SUITS_COMPILE:
            if not records_gradients():
                self._sink.judge(Unchecked(("evaluation",), OLD_TORCH))
                self.stop()
                self._training.wake()
        elif not self._thread.depth and compiled_calls() <= own_frames and not self._before_call(None):
            self._thread.depth = _IN_COMPILED_CALL

    def after_compiled_call(self) -> None:
        if self._thread.depth == _IN_COMPILED_CALL and compiled_calls() <= 1:
            self._thread.depth = 0
            self._note_outputs(None, compiled_result())

    @outside_dynamo
    def _before_call(self, module: nn.Module | None, inputs: Any = ()) -> bool:
        """Returns whether the call is part of training."""
        if is_capturing():
            return True
        is_training = records_gradients() or self._training.is_in_pass or self._runs_loop or in_backward()
        trains = is_training and not self._is_announced
        self.passes += not (trains or self._is_announced)
        if threading.get_ident() == self._home:
            try:
                self._before_training(inputs) if trains else self._before_evaluation(id(module), inputs)
            except PrecisionWarning:
                raise
            except Exception as error:
                self._sink.failed([BadOutput], error)
                self.stop()
        return trains

    def _before_training(self, inputs: Any) -> None:
        if self.passes > self._passes_before or self._training.is_resting:
            self._end_pass()
            self._end_series()
            self._training.wake()
        if self in COMPILED_CALLS.listeners and self._training.has_trained:
            self._until_training.close()
        self._training.model_called(inputs)

    def _before_evaluation(self, key: int, inputs: Any) -> None:
        if self._trace and not self._is_announced and self._calls[key] == _CALLS_IN_A_PASS:
            self._end_pass()
        is_new = not self._is_announced and (key not in self._watched or self._case is not None)
        if self._lengths.is_longer(inputs, is_watched=is_new or self._trace is not None):
            self._watch(object(), saw_start=False)
        elif is_new and not self._trace:
            self._watch(key, saw_start=False)
        if self._trace and not self._is_announced:
            self._calls[key] += 1
            self._watched.add(key)

    @outside_dynamo
    def _note_outputs(self, module: nn.Module | None, result: object) -> None:
        if self._flags is None or in_cuda_graph():
            return
        try:
            if self._trace and self._trace.current and threading.get_ident() == self._home:
                self._trace.run_hidden(self._look_closely, self._trace, module, first_outputs(result))
            else:
                if self._flags.add((self.passes, id(module)), first_outputs(result)):
                    self._read_flags(wait=self._context.run.options.stop_on_non_finite)
        except Exception as error:
            self._flags = None
            self._sink.failed([BadOutput], error)
        if self._case and self._context.run.options.stop_on_non_finite:
            self._publish(self._case)

    # A watched pass

    def _watch(self, key: object, *, saw_start: bool) -> None:
        self._watched.add(key)
        if len(self._watched) > _MOST_PASSES and not self._case:
            return
        self._training.rest()
        unmet, probes = unmet_needs(self._context.run), []
        for cls in (cls for cls in PROBES if cls.evaluates):
            if reason := cls.obstacle(unmet):
                self._sink.judge(Unchecked(cls.facts, reason))
            elif cls.always_runs or self._sink.rules_for(cls.facts):
                probes.append(cls(self._context))
        if probes and not in_cuda_graph():
            with self._sink.protect(*(fact for probe in probes for fact in probe.facts)):
                self._probes.keep(probes)
                trace = EvaluationTrace(self._context.inventory.modules, self._probes)
                self._pass_hooks.on_close(trace.close)
                self._trace = trace.__enter__()
                trace.start_pass(PassKind.EVALUATION, saw_start=saw_start)
                if not saw_start:
                    self._pass_hooks.listen(BACKWARD, lambda call, during: self._end_pass() if call.trains else None)
        self._context.inventory.clear_cache()

    def _look_closely(self, trace: EvaluationTrace, module: nn.Module | None, outputs: list[torch.Tensor]) -> None:
        assert trace.current is not None
        for output in outputs:
            trace.tell("read_back", output)
        bad = untracked(lambda: non_finite(((each, each) for each in outputs), masks_pass=True))
        if bad and not (self._case and self._case.origin):
            buffers = (t for fact, t in self._context.inventory.tensors if fact.is_buffer and plain(t) is t)
            origin = untracked(forward_origin, trace.current.graph, bad[0], buffers)
            case = self._case or BadOutput(self.passes, trace.modules.names.get(id(module)))
            self._case = case._replace(origin=origin)

    def _end_pass(self, results: Sequence[torch.Tensor] = ()) -> None:
        if (trace := self._trace) is None:
            return
        self._trace = None
        self._calls.clear()
        with self._sink.protect(*(fact for probe in self._probes.all for fact in probe.facts)), self._pass_hooks:
            trace.end_pass(results)
            with_ops = tuple(fact for probe in self._probes.all if Need.OPS in probe.needs for fact in probe.facts)
            for reason in trace.blind_spots[:3]:
                self._sink.judge(Unchecked(with_ops, reason))
            untracked(self._probes.send, "verdict", trace.blind_spots)
        self._probes.keep([])
        self._tell_case()
        self._context.inventory.clear_cache()
        self._publish(None)

    # Findings

    def _read_flags(self, *, wait: bool) -> None:
        if self._flags and (bad := self._flags.first_bad(wait=wait)) and not self._case:
            self._case = BadOutput(bad[0], self._context.inventory.modules.names.get(bad[1]))
            self._context.inventory.clear_cache()

    def _end_series(self) -> None:
        for total in self._sums:
            self._sink.judge(total._replace(terms=self.passes - self._passes_before))
        self._passes_before = self.passes

    def _tell_case(self) -> None:
        if self._case:
            self._sink.judge(self._case)
            self._case = self._flags = None

    def _tell(self, fact: object) -> None:
        if isinstance(fact, MatmulWork | ShadowedShare) and not self._training.has_trained:
            self._training.latest[type(fact)] = fact
        if isinstance(fact, Matmuls):
            self._matmuls = self._matmuls or fact
        elif isinstance(fact, RunningSum):
            self._sums.append(fact)
        else:
            self._sink.judge(fact)

    def _failed(self, probes: Sequence[Probe], error: Exception) -> None:
        self._sink.failed([fact for probe in probes for fact in probe.facts], error)


def _entrances(paths: list[Place]) -> Iterator[nn.Module]:
    """The modules that code outside the model calls, or its own methods do, such as `generate` and `decode`."""
    yield from (outer := list(wrappers(paths[0].module)))
    if len(children := list(outer[-1].children())) <= _MOST_CHILDREN:
        yield from children
    yield from (place.module for place in paths if hasattr(type(place.module), "generate"))
