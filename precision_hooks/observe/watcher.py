"""The one mechanism that watches training. It turns torch's own events into calls on the probes."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Protocol

import torch

from ..compat.capture import in_cuda_graph
from ..compat.deepspeed import EngineScaler, around_steps, is_trained_by_engine
from ..compat.events import BACKWARD, STEPS, BackwardCall, note_scaling
from ..compat.frames import compiled_calls
from ..compat.patching import Lifetime
from ..compat.tensors import WeakTensor, untracked
from ..facts import Model, PassesWatched, Run, Unchecked
from ..trace.listeners import Listeners, PassKind
from ..trace.replay import NEW_GRAPHS
from ..trace.tracer import Tracer
from .lengths import Lengths
from .model.inventory import Inventory
from .model.ownership import Ownership
from .optimizer.trials import Simulations
from .passes import StepTrace
from .probes import PROBES
from .probes.base import Host, Need, Probe, ProbeContext, unmet_needs


class Sink(Protocol):
    """The queue of findings, as the watcher sees it."""

    def judge(self, fact: object) -> None: ...

    def rules_for(self, subjects: Iterable[type]) -> list[str]: ...

    def protect(self, *subjects: type) -> AbstractContextManager[None]: ...

    def failed(self, subjects: Iterable[type], error: Exception) -> None: ...


class Supervisor(Protocol):
    """The guard, as the watcher sees it. Each of these may raise."""

    def on_gradients(self) -> None: ...

    def on_first_update(self) -> None: ...

    def on_step(self, optimizer: Any) -> None: ...


class Watcher:
    def __init__(
        self,
        run: Callable[[], Run],
        inventory: Inventory,
        host: Host,
        is_listed_op: Callable[[], bool],
        sink: Sink,
        supervisor: Supervisor,
    ) -> None:
        self.ownership = Ownership(inventory)
        self.context = ProbeContext(run, inventory, self.ownership, Simulations(), host, self._tell, is_listed_op)
        self.latest: dict[type, Any] = {}  # of each kind of fact that the probes have told
        self._sink, self._supervisor = sink, supervisor
        self._probes = Listeners(Probe, self._failed)
        self._lifetime, self._tracer = Lifetime(), Tracer.current()
        self._engine_hooks, self._trace_hooks = self._lifetime.child(), self._lifetime.child()
        self._trace: StepTrace | None = None
        self._missing: dict[Need, str] = {}
        self._left_out: list[Unchecked] = []
        self._batch: object = None
        self._is_watching = self._saw_update = self.is_resting = False
        self._updating: set[int] = set()
        self._may_skip = False  # a loss scaler has the gradients, and no update has followed yet
        self._leader: int | None = None
        self._followers: set[int] = set()
        self._lengths = Lengths()
        self._for_longer: list[Probe] = []  # they watch a longer batch, until this step
        self._longer_until = 0
        self._at_close: list[Probe] = []

    @property
    def steps(self) -> int:
        return self.context.steps

    @property
    def has_trained(self) -> bool:
        return bool(self.context.steps) or self.ownership.saw_backward

    @property
    def is_in_pass(self) -> bool:
        return self._trace is not None and self._trace.current is not None

    def rest(self) -> None:
        """A run that only evaluates must not pay for the hooks that wait for its first step."""
        if self._trace and not (self.has_trained or self.is_in_pass or self.context.run.settings.runs_loop):
            self._trace_hooks.close()
            self._trace, self.is_resting = None, True

    def wake(self) -> None:
        if self.is_resting:
            self.is_resting = False
            self._start_tracing()

    def expect_graphs(self) -> None:
        """Before anything is compiled."""
        with suppress(AttributeError, ImportError):  # the trace session will say so
            self._lifetime.listen(NEW_GRAPHS, self)

    def start(self) -> None:
        self._is_watching, self._tracer = True, Tracer.current()
        self._lifetime.listen(STEPS, self)
        self._lifetime.intercept(torch.utils, "swap_tensors", WeakTensor.around_swap)
        self._follow_scaler(self.context.host.scaler())
        with self._needed_for(Need.OPS, Need.BACKWARD):
            self._lifetime.listen(BACKWARD, self._before_backward)
        if not unmet_needs(self.context.run).keys() & {Need.VALUES, Need.WATCH}:
            self._start_tracing()
        self.models_changed()

    def models_changed(self) -> None:
        context = self.context
        if self._trace:
            self._trace.modules = context.inventory.modules
        if self._is_watching:
            self.ownership.clear_cache()
            self._engine_hooks.close()
            for at, engine in enumerate(filter(is_trained_by_engine, context.inventory.engines())):
                self._follow_engine(engine, counts=at == 0)
        if self._is_watching and not (self.ownership.saw_backward or self._saw_update):
            self._create_probes(self._missing | unmet_needs(context.run))

    def stop(self) -> None:
        self._lifetime.close()
        self._tracer.update()
        self._probes.keep([])
        self._at_close, self._for_longer = [], []
        self._is_watching, self.is_resting, self._trace, self._batch = False, False, None, None

    # Events from the framework

    def batch_loaded(self, batch: object) -> None:
        self._batch = batch if self._probes.all else None

    def model_called(self, inputs: Any) -> None:
        """In training. A much longer batch than the watched ones is watched too."""
        is_watched = self._is_watching or bool(self._for_longer)
        if self._lengths.is_longer(inputs, is_watched=is_watched) and self.context.steps and not in_cuda_graph():
            unmet = self._missing | unmet_needs(self.context.run)
            classes = [cls for cls in PROBES if cls.depends_on_length and not cls.obstacle(unmet)]
            self._for_longer = [cls(self.context) for cls in classes if self.context.run.uses_16_bits]
            self._longer_until = self.context.steps + 1 + bool(compiled_calls())  # inside one, no trace can begin
            self._probes.keep([*self._probes.all, *self._for_longer])
            self._trace_if_wanted()

    def resumed(self) -> None:
        self.context.has_resumed = True

    def count_from(self, steps_before: int) -> None:
        self.context.steps_before = steps_before

    def batch_begins(self) -> None:
        if self._trace:
            self._trace.batch_begins()

    def expect_batch(self) -> None:
        """In a loop that the user writes, nobody says when a batch begins."""
        if self._trace and not self.context.run.settings.runs_loop:
            self._trace.batch_begins()

    def batch_cast(self, before: object, after: object) -> None:
        if self._is_watching and not self._in_cuda_graph():
            self._send("batch_cast", before, after)

    def pause(self) -> None:
        if self._trace:
            self._trace.end_pass()

    def counts_as_step(self, optimizer: object) -> bool:
        """Of several optimizers, the one that steps most often sets the count."""
        if not self._counts(optimizer):
            return False
        if self.context.steps and (key := id(optimizer)) != self._leader and key not in self._followers:
            self._followers.add(key)
            return False
        self._leader = id(optimizer)
        self._followers.clear()
        return True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def ensure_first_update(self) -> None:
        """Just before the first update; or at the end of the first step, if no update showed."""
        if not self._saw_update:
            self._saw_update = True
            self.pause()
            self._supervisor.on_first_update()

    def end_step(self) -> None:
        context, self._batch = self.context, None
        context.steps += 1
        self._updating.clear()
        self.wake()
        if self._trace:
            self._trace.next_step()
        if self._is_watching:
            self._send("step")
        self._send("tick")
        if not self._is_watching:
            every = context.run.options.check_every
            if every and context.steps % every == 0:
                self._send("check", False)
            if self._for_longer and context.steps >= self._longer_until:
                self._judge_longer()
            self._trace_if_wanted()

    def end_watch(self) -> None:
        if self._is_watching:
            self.pause()
            blind_spots, self._is_watching = self._trace.blind_spots if self._trace else [], False
            with_ops = tuple(fact for probe in self._probes.all if Need.OPS in probe.needs for fact in probe.facts)
            for fact in (*self._left_out, *(Unchecked(with_ops, reason) for reason in blind_spots[:3])):
                self._tell(fact)
            if trace := self._trace:
                self._tell(PassesWatched(trace.training_calls - trace.left_out, trace.training_calls))
            self._send("verdict", blind_spots)
            checks_on = self.context.run.options.check_every > 0
            self._probes.keep(p for p in self._probes.all if p.outlasts or (p.is_light and checks_on))
            self._trace_if_wanted()

    def interrupt(self) -> None:
        if not self._in_cuda_graph():
            self._send("interrupted")

    def finish(self) -> None:
        self._judge_longer()
        self._probes.keep([*self._probes.all, *self._at_close])
        self._send("check", True)
        at_close = [probe for probe in self._probes.all if probe.looks_at_close]
        self.stop()
        self._at_close = at_close

    # Events from torch. They come for every model in the process, and on any thread

    def before_update(self, optimizer: Any) -> None:
        if id(optimizer) not in self._updating and self._counts(optimizer):  # no second call of a closure, say
            self._updating.add(id(optimizer))
            self._before_update("update", optimizer)

    def after_update(self, optimizer: Any) -> None:
        if id(optimizer) in self._updating:
            self._updating.discard(id(optimizer))
            self._may_skip = False
            self._count_unmanaged(optimizer)

    def _unscale(self, proceed: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self._counts(optimizer):
            self._may_skip = True
            self._before_update("unscale")
        return proceed(optimizer, *args, **kwargs)

    def _scaled_step(self, proceed: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = self._unscale(proceed, optimizer, *args, **kwargs)
        if not torch.compiler.is_compiling() and self._may_skip:
            self._count_unmanaged(optimizer)
        return result

    def _count_unmanaged(self, optimizer: Any) -> None:
        """No framework says when such an optimizer has stepped."""
        run = self.context.run
        if optimizer in self.ownership.unmanaged and not (run.settings.runs_loop or run.traits.has_own_scaler):
            self._supervisor.on_step(optimizer)

    def _before_update(self, event: str, *args: Any) -> None:
        if not self._saw_update:
            self.ensure_first_update()
        self._send(event, *args)

    def _before_backward(self, call: BackwardCall, during: Lifetime) -> Callable[[], None] | None:
        if call.is_nested or not call.trains or self._in_cuda_graph() or not self._owns_backward(call.outputs):
            return None
        self._follow_scaler(call.scaler)
        if call.loss is not None:
            self._send("backward", call.loss, self._batch)
        return lambda: self._after_backward(call)

    def _after_backward(self, call: BackwardCall) -> None:
        has_scaler = self.context.scaler is not None
        if self._trace or self._is_watching or has_scaler:
            self._send("gradients")
        if self._trace:
            self._trace.end_pass([] if call.loss is None else [call.loss])
        self._supervisor.on_gradients()
        if self._trace and has_scaler:  # to see who touches the gradients before the scaler does
            self._trace.start_pass(PassKind.TRAINING, saw_start=False)

    # Whether an event counts

    def _counts(self, optimizer: Any) -> bool:
        if self._in_cuda_graph():
            return False
        if optimizer is None or not self._is_watching:
            return optimizer is None or self.ownership.knows(optimizer)
        with self._sink.protect(Model):
            return self.ownership.owns_optimizer(optimizer)
        return False

    def _owns_backward(self, outputs: Any) -> bool:
        try:
            return self.ownership.owns_backward(outputs)
        except Exception as error:
            self._sink.failed([Model], error)
            return bool(outputs)

    def _in_cuda_graph(self) -> bool:
        if is_captured := in_cuda_graph():
            self._tell(Unchecked(("the rules on steps",), "what a CUDA graph replays cannot be seen"))
        return is_captured

    # The probes

    def _create_probes(self, unmet: dict[Need, str]) -> None:
        probes, self._left_out = [], []
        for cls in PROBES:
            if reason := cls.obstacle(unmet):
                self._left_out.append(Unchecked(cls.facts, reason))
            elif cls.always_runs or self._sink.rules_for(cls.facts):
                with self._sink.protect(*cls.facts):
                    probes.append(cls(self.context))
        self._probes.keep(probes)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _send(self, event: str, *args: Any) -> None:
        if self._tracer.is_placed:
            self._tracer.run_hidden(untracked, self._probes.send, event, *args)
        else:
            untracked(self._probes.send, event, *args)
        if event != "update" or not self._is_watching:  # there may be hundreds of optimizers in a watched step
            self.context.inventory.clear_cache()

    def _tell(self, fact: object) -> None:
        self.latest[type(fact)] = fact
        self._sink.judge(fact)
        self._probes.send("fact", fact)

    def _failed(self, probes: Sequence[Probe], error: Exception) -> None:
        self._sink.failed([fact for probe in probes for fact in probe.facts], error)

    def _judge_longer(self) -> None:
        for probe in (probe for probe in self._for_longer if probe in self._probes.all):
            with self._sink.protect(*probe.facts):
                probe.verdict([])
        self._probes.keep(probe for probe in self._probes.all if probe not in self._for_longer)
        self._for_longer = []

    def _trace_if_wanted(self) -> None:
        if self._for_longer or any(probe.wants_trace for probe in self._probes.of("wants_trace")):
            self._start_tracing()
        elif self._trace:
            self._trace_hooks.close()
            self._trace = None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _start_tracing(self) -> None:
        if self._trace is None and Need.OPS not in self._missing:
            with self._needed_for(Need.OPS):
                trace = StepTrace(self.context.inventory.modules, self._probes)
                self._trace_hooks.on_close(trace.close)
                self._trace = trace.__enter__()

    @contextmanager
    def _needed_for(self, *needs: Need) -> Iterator[None]:
        try:
            yield
        except (AttributeError, ImportError) as error:
            self._missing |= dict.fromkeys(needs, f"torch {torch.__version__} lacks a name that this needs ({error})")

    def _follow_engine(self, engine: Any, *, counts: bool) -> None:
        def step(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if isinstance(self.context.scaler, EngineScaler):
                self._before_update("unscale")
            result = proceed(*args, **kwargs)
            self._send("engine_step", not owner().was_step_applied())
            if not self.context.run.settings.runs_loop:
                self._supervisor.on_step(None)
            return result

        owner: Any = weakref.ref(engine)
        for method in {"backward", "scale"} & set(dir(type(engine))):
            self._engine_hooks.intercept_on(engine, method, _note_loss)
        if counts:
            around_steps(self._engine_hooks, engine, step)
        if counts and (scaler := EngineScaler(engine)).get_scale() != 1:
            self.context.scaler = scaler

    def _follow_scaler(self, scaler: Any) -> None:
        if scaler is not None and self.context.scaler is None and scaler.is_enabled():
            self.context.scaler = scaler
            self._lifetime.intercept_on(scaler, "unscale_", self._unscale)
            self._lifetime.intercept_on(scaler, "step", self._scaled_step)


def _note_loss(proceed: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
    """An engine with a scaler of its own is about to scale it."""
    if not torch.compiler.is_compiling():
        note_scaling(None, loss)
    return proceed(loss, *args, **kwargs)
