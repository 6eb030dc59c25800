"""Turns torch's own events into those of a run: which backward passes and updates are the guarded models'."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import torch

from ..compat.capture import in_cuda_graph
from ..compat.deepspeed import EngineScaler, around_steps, is_trained_by_engine
from ..compat.events import BACKWARD, STEPS, BackwardCall, note_scaling
from ..compat.patching import Lifetime
from ..compat.tensors import WeakTensor
from ..facts import Model, Unchecked
from ..trace.listeners import PassKind
from ..trace.replay import NEW_GRAPHS
from .probes.base import Need
from .scheduler import Scheduler
from .window import Sink


class Supervisor(Protocol):
    """The guard, as the training events see it. Each of these may raise."""

    def on_gradients(self) -> None: ...

    def on_first_update(self) -> None: ...

    def on_step(self, optimizer: Any) -> None: ...


class TrainingEvents:
    """Hears the framework and torch, and passes on to the scheduler what belongs to this run."""

    def __init__(self, scheduler: Scheduler, sink: Sink, supervisor: Supervisor) -> None:
        self._scheduler, self._sink, self._supervisor = scheduler, sink, supervisor
        self._context = scheduler.context
        self._ownership, self._progress = scheduler.context.ownership, scheduler.context.progress
        self._lifetime = Lifetime()
        self._engine_hooks = self._lifetime.child()
        self._batch: object = None
        self._saw_update = False
        self._updating: set[int] = set()  # the optimizers that are inside their step, by `id`
        self._may_skip = False  # a loss scaler has the gradients, and no update has followed yet
        self._leader: int | None = None  # the optimizer that sets the count of steps
        self._followers: set[int] = set()  # those that have stepped since it did

    def expect_graphs(self) -> None:
        """Before anything is compiled."""
        with suppress(AttributeError, ImportError):  # the trace session will say so
            self._lifetime.listen(NEW_GRAPHS, self)

    def start(self, steps_before: int) -> None:
        self._progress.steps_before = steps_before
        self._lifetime.listen(STEPS, self)
        self._lifetime.intercept(torch.utils, "swap_tensors", WeakTensor.around_swap)
        self._follow_scaler(self._context.host.scaler())
        try:
            self._lifetime.listen(BACKWARD, self._before_backward)
        except (AttributeError, ImportError) as error:
            self._scheduler.note_missing(error, Need.OPS, Need.BACKWARD)
        self._scheduler.start()
        self.models_changed()

    def models_changed(self) -> None:
        if self._scheduler.in_first_steps:
            self._ownership.clear_cache()
            self._engine_hooks.close()
            for at, engine in enumerate(filter(is_trained_by_engine, self._context.inventory.engines())):
                self._follow_engine(engine, counts=at == 0)
        self._scheduler.models_changed(has_trained=self._ownership.saw_backward or self._saw_update)

    def finish(self) -> None:
        """Training has ended in good order."""
        self._scheduler.finish()
        self._lifetime.close()
        self._batch = None

    def stop(self) -> None:
        self._lifetime.close()
        self._scheduler.stop()
        self._batch = None

    # Events from the framework

    def batch_loaded(self, batch: object) -> None:
        self._batch = batch if self._scheduler.listeners.all else None

    def batch_begins(self) -> None:
        if trace := self._scheduler.trace:
            trace.batch_begins()

    def expect_batch(self) -> None:
        """In a loop that the user writes, nobody says when a batch begins."""
        if self._scheduler.window and not self._context.run.settings.runs_loop:
            self.batch_begins()

    def batch_cast(self, before: object, after: object) -> None:
        if self._scheduler.in_first_steps and not self._in_cuda_graph():
            self._scheduler.send("batch_cast", before, after)

    def counts_as_step(self, optimizer: object) -> bool:
        """Of several optimizers, the one that steps most often sets the count."""
        if not self._counts(optimizer):
            return False
        key = id(optimizer)
        if self._progress.steps and key != self._leader and key not in self._followers:
            self._followers.add(key)
            return False
        self._leader = key
        self._followers.clear()
        return True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def ensure_first_update(self) -> None:
        """Just before the first update; or at the end of the first step, if no update showed."""
        if not self._saw_update:
            self._saw_update = True
            self._scheduler.end_pass()
            self._supervisor.on_first_update()

    def end_step(self) -> None:
        self._batch = None
        self._updating.clear()
        self._scheduler.end_step()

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
        if optimizer in self._ownership.unmanaged:
            run = self._context.run
            if not (run.settings.runs_loop or run.traits.has_own_scaler):
                self._supervisor.on_step(optimizer)

    def _before_update(self, event: str, *args: Any) -> None:
        if not self._saw_update:
            self.ensure_first_update()
        self._scheduler.send(event, *args)

    def _before_backward(self, call: BackwardCall, during: Lifetime) -> Callable[[], None] | None:
        is_of_interest = (call.trains or call.scaler is not None) and not call.is_nested
        if not is_of_interest or self._in_cuda_graph() or not self._owns_backward(call.outputs):
            return None
        self._follow_scaler(call.scaler)  # `autograd.grad` may be first to get the scaled loss, as for a penalty
        if not call.trains:
            return None
        if call.loss is not None:
            self._scheduler.send("backward", call.loss, self._batch)
        return lambda: self._after_backward(call)

    def _after_backward(self, call: BackwardCall) -> None:
        scheduler, has_scaler = self._scheduler, self._progress.scaler is not None
        if scheduler.window or has_scaler:
            scheduler.send("gradients")
            scheduler.end_backward([] if call.loss is None else [call.loss])
        self._supervisor.on_gradients()
        if has_scaler and (trace := scheduler.trace):  # to see who touches the gradients before the scaler does
            trace.start_pass(PassKind.TRAINING, saw_start=False)

    # Whether an event counts

    def _counts(self, optimizer: Any) -> bool:
        if self._in_cuda_graph():
            return False
        if optimizer is None:
            return True
        if self._scheduler.window is None or not self._scheduler.in_first_steps:
            return self._ownership.knows(optimizer)
        with self._sink.protect(Model):
            return self._ownership.owns_optimizer(optimizer)
        return False

    def _owns_backward(self, outputs: Any) -> bool:
        try:
            return self._ownership.owns_backward(outputs)
        except Exception as error:
            self._sink.failed([Model], error)
            return bool(outputs)

    def _in_cuda_graph(self) -> bool:
        if not in_cuda_graph():
            return False
        self._context.tell(Unchecked(("the rules on steps",), "what a CUDA graph replays cannot be seen"))
        return True

    # Loss scalers, and engines that step by themselves

    def _follow_engine(self, engine: Any, *, counts: bool) -> None:
        def step(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if isinstance(self._progress.scaler, EngineScaler):
                self._before_update("unscale")
            result = proceed(*args, **kwargs)
            self._scheduler.send("engine_step", not owner().was_step_applied())
            if not self._context.run.settings.runs_loop:
                self._supervisor.on_step(None)
            return result

        owner: Any = weakref.ref(engine)
        for method in {"backward", "scale"} & set(dir(type(engine))):
            self._engine_hooks.intercept_on(engine, method, _note_loss)
        if counts:
            around_steps(self._engine_hooks, engine, step)
            scaler = EngineScaler(engine)
            if scaler.get_scale() != 1:
                self._progress.scaler = scaler

    def _follow_scaler(self, scaler: Any) -> None:
        if scaler is not None and self._progress.scaler is None and scaler.is_enabled():
            self._progress.scaler = scaler
            self._lifetime.intercept_on(scaler, "unscale_", self._unscale)
            self._lifetime.intercept_on(scaler, "step", self._scaled_step)


def _note_loss(proceed: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
    """An engine with a scaler of its own is about to scale it."""
    if not torch.compiler.is_compiling():
        note_scaling(None, loss)
    return proceed(loss, *args, **kwargs)
