"""The one mechanism that watches training. It turns torch's own events into calls on the probes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import torch

from ..compat.capture import in_cuda_graph
from ..compat.events import BACKWARD, COMPILED_CALLS, MODULE_CALLS, STEPS
from ..compat.tensors import without_function_modes
from ..facts import Model, Unchecked
from ..trace.tracer import SUITS_COMPILE, Op
from .probe_set import ProbeSet, Sink, unmet_needs
from .probes.base import Need, ProbeContext
from .scaling import LossScaling
from .window import Window

_NOTHING = nullcontext()


class Supervisor(Protocol):
    """The guard, as the watcher sees it. Each of these may raise."""

    def on_gradients(self) -> None: ...

    def on_first_update(self) -> None: ...

    def on_step(self, optimizer: Any) -> None: ...


class Watcher:
    def __init__(self, context: ProbeContext, sink: Sink, supervisor: Supervisor) -> None:
        self._context, self._sink, self._supervisor = context, sink, supervisor
        self._probes = ProbeSet(context, sink)
        self._ownership = context.ownership
        self._scaling = LossScaling(self._before_unscale, self._after_scaled_step)
        self._window: Window | None = None
        self._missing: dict[Need, str] = {}
        self._gradient_hooks, self._step_hooks, self._window_hooks = ExitStack(), ExitStack(), ExitStack()
        self._is_watching = self._saw_update = self._in_backward = False
        self._updating: int | None = None
        self._may_skip = False  # a loss scaler has the gradients, and no update has followed yet
        self._leader: int | None = None
        self._followers: set[int] = set()

    @property
    def steps(self) -> int:
        return self._context.steps

    @property
    def matmul_work(self) -> Counter[torch.dtype]:
        threads = self._context.threads
        if threads.have_replicas and threads.callers_autocast:  # which the replicas may not have followed
            return Counter({threads.callers_autocast: 1})
        return self._context.work + threads.work

    def start(self) -> None:
        self._is_watching = True
        self._step_hooks.callback(STEPS.add(self))
        self._gradient_hooks.callback(self._scaling.stop)
        self._scaling.start()
        self._follow_scaler(self._context.host.scaler())
        with self._needed_for(Need.OPS, Need.BACKWARD):
            self._gradient_hooks.callback(BACKWARD.add(self._around_backward))
            if not unmet_needs(self._context.run).keys() & {Need.VALUES, Need.WATCH}:
                with self._needed_for(Need.OPS):
                    self._window = Window(self._on_op)
                    self._context.tracer = self._window.tracer
                    for event in (MODULE_CALLS, COMPILED_CALLS):
                        self._window_hooks.callback(event.add(self._context.threads))
        self.models_changed()

    def models_changed(self) -> None:
        context = self._context
        if self._window:
            self._window.modules = context.threads.modules = context.modules = context.inventory.modules
        if self._is_watching:
            self._ownership.clear_cache()
            self._scaling.follow_engines(paths[0].module for paths in context.inventory.paths.values())
        if self._is_watching and not (self._ownership.saw_backward or self._saw_update):
            self._probes.create(self._missing | unmet_needs(context.run))

    def stop(self) -> None:
        self._close_window()
        self._gradient_hooks.close()
        self._step_hooks.close()
        self._probes.keep([])
        self._context.batch = None

    # Events from the framework

    def batch_loaded(self, batch: object) -> None:
        self._context.batch = batch if self._probes.probes else None

    def resumed(self) -> None:
        self._context.has_resumed = True

    def batch_begins(self) -> None:
        if self._window:
            self._window.open_for_batch()
        if self._window or self._context.is_reopened:
            self._send("batch")

    def expect_batch(self) -> None:
        """In a loop that the user writes, nobody says when a batch begins."""
        if (self._window or self._context.is_reopened) and not self._context.run.settings.runs_loop:
            if self._window:
                self._window.open_ahead()
            self._send("batch")

    def batch_cast(self, before: object, after: object) -> None:
        if self._is_watching and not self._in_cuda_graph():
            self._send("batch_cast", before, after)

    def pause(self) -> None:
        if self._window:
            self._window.set_open(False)

    def counts_as_step(self, optimizer: object) -> bool:
        """Of several optimizers, the one that steps most often sets the count."""
        if self._in_cuda_graph() or not (optimizer is None or self._is_ours(optimizer)):
            return False
        if self.steps and (key := id(optimizer)) != self._leader and key not in self._followers:
            self._followers.add(key)
            return False
        self._leader = id(optimizer)
        self._followers.clear()
        return True

    def ensure_first_update(self) -> None:
        """Just before the first update; or at the end of the first step, if no update showed."""
        self.pause()
        if not self._saw_update:
            self._saw_update = True
            self._supervisor.on_first_update()

    def end_step(self) -> None:
        context, every = self._context, self._context.run.options.check_every
        context.steps += 1
        self._updating = context.batch = None
        if self._window:
            self._window.next_step()
        if self._is_watching:
            self._send("step")
        self._probes.send("tick")
        context.inventory.clear_cache()
        if not self._is_watching:
            if every and context.steps % every == 0:
                self._send("check", False)
            self._drop_idle_hooks()

    def end_watch(self) -> None:
        if self._is_watching:
            self._close_window()
            self._probes.tell_limits(self._hidden_ops())
            self._send("verdict")
            checks_on = self._context.run.options.check_every > 0
            self._probes.keep(p for p in self._probes.probes if p.outlasts or (p.is_light and checks_on))
            self._drop_idle_hooks()

    def interrupt(self) -> None:
        if not self._in_cuda_graph():
            self._send("interrupted")

    def finish(self) -> None:
        self._send("check", True)
        self.stop()

    # Events from torch

    def before_update(self, optimizer: Any) -> None:
        if self._updating == (key := id(optimizer)):  # a second call of the closure, or `super().step()`
            return
        self._updating = key
        if self._is_watching:
            self._before_watched_update(optimizer, "update", optimizer)
        elif any(probe.wants_update for probe in self._probes.listening("update")) and self._counts(optimizer):
            self._send("update", optimizer)

    def after_update(self, optimizer: Any) -> None:
        if self._updating == id(optimizer):
            self._updating, self._may_skip = None, False
            self._count_unmanaged(optimizer)

    def _after_scaled_step(self, optimizer: Any) -> None:
        if self._may_skip:
            self._count_unmanaged(optimizer)

    def _count_unmanaged(self, optimizer: Any) -> None:
        """No framework says when such an optimizer has stepped."""
        if optimizer in self._ownership.unmanaged and not self._context.run.settings.runs_loop:
            self._supervisor.on_step(optimizer)

    def _before_unscale(self, optimizer: Any) -> None:
        self._may_skip = True
        if self._is_watching:
            self._before_watched_update(optimizer, "unscale")
        elif self._counts(optimizer):
            self._send("unscale")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_watched_update(self, optimizer: Any, event: str, *args: Any) -> None:
        self.pause()
        if self._counts(optimizer):
            self.ensure_first_update()
            self._send(event, *args)

    @contextmanager
    def _around_backward(self, outputs: Any, trains: bool) -> Iterator[None]:
        if self._in_backward:  # reentrant checkpointing
            yield
            return
        scaler, loss = self._scaling.take()
        if is_ours := trains and not self._in_cuda_graph() and self._owns_backward(outputs):
            self.pause()
            self._follow_scaler(scaler)
            if isinstance(outputs[0], torch.Tensor):
                self._send("backward", outputs[0] if loss is None else loss)
        self._in_backward = self._context.threads.is_paused = True
        try:
            with self._window.suspended() if self._window else _NOTHING:
                yield
        finally:
            self._in_backward = self._context.threads.is_paused = False
        if is_ours:
            if self._is_watching or self._context.is_reopened or self._context.scaler is not None:
                self._send("gradients")
            self._supervisor.on_gradients()
            if self._window and self._context.scaler is not None:
                self._window.set_open(True)  # to see who touches the gradients before the scaler does

    def _on_op(self, op: Op) -> None:
        self._context.compiled = self._window is not None and self._window.saw_compiled_code
        if not self._in_cuda_graph():
            with without_function_modes():
                self._probes.send("op", op, op=op.name)

    # Whether an event counts

    def _counts(self, optimizer: Any) -> bool:
        return not self._in_cuda_graph() and self._is_ours(optimizer)

    def _is_ours(self, optimizer: Any) -> bool:
        if self._is_watching:
            with self._sink.protect(Model):
                return self._ownership.owns_optimizer(optimizer)
        return not self._ownership.is_foreign(optimizer)

    def _owns_backward(self, outputs: Any) -> bool:
        try:
            return self._ownership.owns_backward(outputs)
        except Exception as error:
            self._sink.failed([Model], error)
            return bool(outputs)

    def _in_cuda_graph(self) -> bool:
        if is_captured := in_cuda_graph():
            self._context.tell(Unchecked(("the rules on steps",), "what a CUDA graph replays cannot be seen"))
        return is_captured

    # The probes

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _send(self, event: str, *args: Any) -> None:
        """Out of sight of the tracer, of autograd, and of the user's function modes and tensor subclasses."""
        if self._probes.listening(event):
            tracer = self._context.tracer
            hidden = tracer.aside(from_all=True) if tracer and tracer.is_in_use else _NOTHING
            with hidden, without_function_modes(), torch.no_grad():
                self._probes.send(event, *args)
            if event != "update" or not self._is_watching:  # there may be hundreds of optimizers in a watched step
                self._context.inventory.clear_cache()

    @contextmanager
    def _needed_for(self, *needs: Need) -> Iterator[None]:
        try:
            yield
        except (AttributeError, ImportError) as error:
            self._missing |= dict.fromkeys(needs, f"torch {torch.__version__} lacks a name that this needs ({error})")

    def _follow_scaler(self, scaler: Any) -> None:
        if self._context.scaler is None and scaler is not None and scaler.is_enabled():
            self._context.scaler = scaler
            self._scaling.follow_scaler(scaler)

    def _drop_idle_hooks(self) -> None:
        if not (
            self._probes.listening("backward") or self._probes.listening("gradients") or self._context.compiled
        ):  # dynamo would see the change
            self._gradient_hooks.close()

    def _close_window(self) -> None:
        context = self._context
        if self._window:
            context.compiled, context.partial = self._window.saw_compiled_code, self._window.ran_out
            self._window.close()
        self._window_hooks.close()
        self._is_watching, self._window = False, None
        context.modules = context.threads.modules = {}

    def _hidden_ops(self) -> str | None:
        if self._context.compiled and not SUITS_COMPILE:
            return "this torch cannot show the ops of a run that compiles; torch 2.13 can"
        if self._context.compiled:
            return "the ops and modules inside compiled code cannot be seen"
        if self._context.threads.have_run:
            return "the ops of modules that run on other threads, as under nn.DataParallel, cannot be seen"
        return "a step had more ops than are watched" if self._context.partial else None
