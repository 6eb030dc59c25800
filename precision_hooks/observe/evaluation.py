"""Evaluation and inference: the first passes get a window each, and later ones are checked by their outputs."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import nn

from ..compat.capture import in_cuda_graph
from ..compat.compiler import outside_dynamo
from ..compat.events import BACKWARD, BackwardCall
from ..compat.patching import Lifetime
from ..compat.tensors import plain, untracked
from ..facts import BadOutput, Matmuls, MatmulWork, PassFigures, RunningSum, ShadowedPasses
from .finite import non_finite
from .lengths import Lengths
from .origins import forward_origin
from .outputs import OutputFlags, first_outputs
from .passes import EvaluationTrace
from .probes.rounding import InputProbe
from .scheduler import Scheduler
from .window import Sink, Slot, Window, facts_of

_MOST_PASSES = 24  # that are watched, in all
_CALLS_IN_A_PASS = 2  # where nobody says when one begins: so the code before the second call is seen
_BATCHES_WITH_CASTS = 2  # that are checked for what a framework's cast did to them


class Evaluation:
    """A framework says where a pass begins and ends. Elsewhere a call without gradients begins one, on any thread.

    One pass is watched at a time. Other threads' calls go on beside it, and only their outputs are checked.
    """

    def __init__(self, scheduler: Scheduler, sink: Sink, publish: Callable[[BadOutput | None], None]) -> None:
        """`publish` tells what the sink has got. With a bad output, it stops the run."""
        self.passes = 0
        self.is_announced = False  # the framework has said that a pass is under way
        self.is_under_way = False  # there has been a pass since the last training call
        self.stops_on_non_finite = scheduler.context.run.options.stop_on_non_finite
        self._scheduler, self._sink, self._publish = scheduler, sink, publish
        self._context = scheduler.context.for_evaluation(self._tell)
        self._lock = threading.RLock()
        self._slot = Slot(lambda probes, error: sink.failed(facts_of(probes), error))
        self._window: Window | None = None
        self._watched: set[object] = set()  # a framework's keys, and the ids of modules
        self._calls: Counter[int] = Counter()  # in the watched pass
        self._lengths = Lengths()
        self._batches_cast = 0
        self._flags: OutputFlags | None = OutputFlags()  # None once a bad output has been told
        self._bad_output: BadOutput | None = None  # its origin is sought in the next pass
        self._matmuls: Matmuls | None = None
        self._sums: list[RunningSum] = []
        self._passes_before = 0  # this series of them

    def stop(self) -> None:
        self._slot.clear()
        self._window = None
        self._flags, self.is_announced = None, False

    def close(self) -> None:
        """For good. A call that is just beginning on another thread is no longer watched either."""
        self._slot.end()
        self.stop()

    def finish(self) -> None:
        """Evaluation has ended, for now."""
        with self._lock:
            self.end_pass()
            self._end_series()
            self._read_flags(wait=True)
            self._tell_bad_output()
        if self._matmuls and not self._scheduler.context.has_trained:  # beside training, another precision may be meant
            self._sink.judge(self._matmuls)
        self._matmuls = None

    def interrupt(self) -> None:
        """An exception has ended the pass."""
        window, self._window = self._window, None
        if window:
            window.send(lambda probe: probe.interrupted())
            window.abandon()

    # Events from the framework

    def batch_cast(self, before: object, after: object) -> None:
        self._batches_cast += 1
        if self._batches_cast <= _BATCHES_WITH_CASTS and not InputProbe.obstacle(self._scheduler.unmet_needs()):
            with self._sink.protect(*InputProbe.facts):
                untracked(InputProbe(self._context).batch_cast, before, after)

    def pass_begins(self, key: object) -> None:
        """The first pass with each key is watched."""
        self.end_pass()
        self._scheduler.end_pass()
        self.is_announced = self.is_under_way = True
        self.passes += 1
        if key not in self._watched or self._bad_output:
            self._watch(key, saw_start=True)

    def pass_ends(self, result: object) -> None:
        self.call_returned(None, result)
        self.is_announced = False
        if self._window:
            self.end_pass(first_outputs(result))

    # Calls of the model

    def call_begins(self, key: int, inputs: object) -> None:
        with self._lock:
            self.is_under_way = True
            self.passes += not self.is_announced
            if self._window and not self.is_announced and self._pass_is_over(key):
                self.end_pass()
            if self._window and not self._is_on_this_thread():
                self._calls[key] += 1
                return
            is_new = not self.is_announced and (key not in self._watched or self._bad_output is not None)
            if self._lengths.is_longer(inputs, is_watched=is_new or self._window is not None):
                self._watch(object(), saw_start=False)
            elif is_new and not self._window:
                self._watch(key, saw_start=False)
            if self._window and not self.is_announced:
                self._calls[key] += 1
                self._watched.add(key)

    @outside_dynamo
    def call_returned(self, module: nn.Module | None, result: object) -> None:
        if self._flags is None or in_cuda_graph():
            return
        with self._lock:
            try:
                self._check_outputs(module, first_outputs(result))
            except Exception as error:
                self._flags = None
                self._sink.failed([BadOutput], error)
        if self._bad_output and self.stops_on_non_finite:
            self._publish(self._bad_output)

    def training_resumes(self) -> None:
        with self._lock:
            if not self._is_busy_elsewhere():
                self.end_pass()
                self._end_series()
                self.is_under_way = False
            self._scheduler.resume_tracing()

    # A watched pass

    @property
    def _trace(self) -> EvaluationTrace | None:
        trace = self._window and self._window.trace
        return trace if isinstance(trace, EvaluationTrace) else None

    def _is_on_this_thread(self) -> bool:
        return (trace := self._trace) is not None and trace.thread is threading.current_thread()

    def _is_busy_elsewhere(self) -> bool:
        return (trace := self._trace) is not None and trace.is_in_call and not self._is_on_this_thread()

    def _pass_is_over(self, key: int) -> bool:
        """Asked as a call begins. The thread of the pass may have ended, or wait in a pool."""
        if (trace := self._trace) is None or not trace.thread.is_alive():
            return True
        if not trace.has_seen_a_call and not self._is_on_this_thread():
            return False  # its thread has opened it, and others have overtaken that one
        return self._calls[key] >= _CALLS_IN_A_PASS and not self._is_busy_elsewhere()

    def _watch(self, key: object, *, saw_start: bool) -> None:
        self._watched.add(key)
        if len(self._watched) > _MOST_PASSES and not self._bad_output:
            return
        self._window = window = self._scheduler.open_evaluation(
            self._context, self._sink, self._slot, saw_start=saw_start
        )
        if (trace := self._trace) and not self.is_announced:
            trace.when_spent = self.end_pass
            window.while_tracing.listen(BACKWARD, self._before_backward)

    def _before_backward(self, call: BackwardCall, during: Lifetime) -> None:
        if call.trains and self._is_on_this_thread():
            self.end_pass()

    def end_pass(self, results: Sequence[torch.Tensor] = ()) -> None:
        if self._window is None:
            return
        with self._lock:
            window, self._window = self._window, None
            if window is None:  # another thread was first
                return
            self._calls.clear()
            with self._sink.protect(*facts_of(window.probes)):
                window.close(results)
            self._tell_bad_output()
        self._publish(None)

    # Findings

    def _check_outputs(self, module: nn.Module | None, outputs: list[torch.Tensor]) -> None:
        trace = self._trace
        if trace and trace.current and self._is_on_this_thread():
            trace.run_hidden(self._look_closely, trace, module, outputs)
        elif self._flags and self._flags.add((self.passes, id(module)), outputs):
            self._read_flags(wait=self.stops_on_non_finite)

    def _look_closely(self, trace: EvaluationTrace, module: nn.Module | None, outputs: list[torch.Tensor]) -> None:
        assert trace.current is not None
        for output in outputs:
            trace.tell("read_back", output)
        bad = untracked(lambda: non_finite(((each, each) for each in outputs), masks_pass=True))
        if bad and not (self._bad_output and self._bad_output.origin):
            buffers = (t for fact, t in self._context.inventory.tensors if fact.is_buffer and plain(t) is t)
            origin = untracked(forward_origin, trace.current.graph, bad[0], buffers)
            known = self._bad_output or BadOutput(self.passes, trace.modules.names.get(id(module)))
            self._bad_output = known._replace(origin=origin)

    def _read_flags(self, *, wait: bool) -> None:
        bad = self._flags.first_bad(wait=wait) if self._flags else None
        if bad and not self._bad_output:
            number, module = bad
            self._bad_output = BadOutput(number, self._context.inventory.modules.names.get(module))
            self._context.inventory.clear_cache()

    def _end_series(self) -> None:
        for total in self._sums:
            self._sink.judge(total._replace(terms=self.passes - self._passes_before))
        self._passes_before = self.passes

    def _tell_bad_output(self) -> None:
        if self._bad_output:
            self._sink.judge(self._bad_output)
            self._bad_output = self._flags = None

    def _tell(self, fact: object) -> None:
        if not self._scheduler.context.has_trained:
            self._describe_run(fact)
        if isinstance(fact, Matmuls):
            self._matmuls = self._matmuls or fact
        elif isinstance(fact, RunningSum):
            self._sums.append(fact)
        else:
            self._sink.judge(fact)

    def _describe_run(self, fact: object) -> None:
        """Until a run trains, its first and closing lines are about its evaluation."""
        if isinstance(fact, MatmulWork):
            self._scheduler.latest[MatmulWork] = fact
        elif isinstance(fact, PassFigures) and fact.shadowed is not None:
            self._scheduler.latest[ShadowedPasses] = ShadowedPasses((), 0, fact.shadowed, fact.is_sampled)
