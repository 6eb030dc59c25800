"""The one mechanism that watches training. It turns torch's own events into calls on the probes."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import torch

from ..compat.events import BACKWARD, SCALING, STEPS
from ..compat.patching import intercept_on
from ..compat.tensors import untracked, without_function_modes
from ..facts import Model
from .probe_set import ProbeSet, Sink, unmet_needs
from .probes.base import Need, ProbeContext
from .tracer import SUITS_COMPILE, Op
from .window import Window


class Supervisor(Protocol):
    """The guard, as the watcher sees it. Each of these may raise."""

    def on_first_gradients(self) -> None: ...

    def on_first_update(self) -> None: ...

    def on_step(self, optimizer: Any) -> None: ...


class Watcher:
    def __init__(self, context: ProbeContext, sink: Sink, supervisor: Supervisor) -> None:
        self._context, self._sink, self._supervisor = context, sink, supervisor
        self._probes = ProbeSet(context, sink)
        self._window: Window | None = None
        self._missing: dict[Need, str] = {}
        self._gradient_hooks, self._step_hooks = ExitStack(), ExitStack()
        self._is_watching = self._saw_backward = self._saw_update = False
        self._unscaled_loss: torch.Tensor | None = None
        self._in_backward = False
        self._updating: int | None = None
        self._leader: int | None = None
        self._followers: set[int] = set()
        self._adopted: set[int] = set()

    @property
    def steps(self) -> int:
        return self._context.steps

    @property
    def matmuls(self) -> Counter[torch.dtype]:
        return self._context.matmuls

    def start(self) -> None:
        self._is_watching = True
        self._step_hooks.callback(STEPS.add(self))
        self._gradient_hooks.callback(SCALING.add(self._on_scale))
        self._follow_scaler(self._context.host.scaler())
        with self._needed_for(Need.OPS, Need.BACKWARD):
            self._gradient_hooks.callback(BACKWARD.add(self._around_backward))
            if not unmet_needs(self._context.run).keys() & {Need.VALUES, Need.WATCH}:
                with self._needed_for(Need.OPS):
                    self._window = Window(self._on_op)
        self.models_changed()

    def models_changed(self) -> None:
        if self._window:
            self._window.modules = self._context.modules = self._context.inventory.modules
        if self._is_watching and not (self._saw_backward or self._saw_update):
            self._probes.create(self._missing | unmet_needs(self._context.run))

    def stop(self) -> None:
        self._is_watching = False
        self._close_window()
        self._gradient_hooks.close()
        self._step_hooks.close()
        self._probes.keep([])

    # Events from the framework

    def batch_begins(self) -> None:
        if self._window:
            self._window.open_for_batch()

    def expect_batch(self) -> None:
        """In a loop that the user writes, nobody says when a batch begins."""
        if self._window and not self._context.run.settings.runs_loop:
            self._window.open_ahead()

    def batch_cast(self, before: object, after: object) -> None:
        if self._is_watching:
            self._send("batch_cast", before, after)

    def pause(self) -> None:
        if self._window:
            self._window.set_open(False)

    def counts_as_step(self, optimizer: object) -> bool:
        """Of several optimizers, the one that steps most often sets the count."""
        if optimizer is not None and optimizer not in self._context.inventory.optimizers:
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
        self._updating = None
        if self._window:
            self._window.next_step()
        if self._is_watching:
            self._send("step")
        self._probes.send("tick")
        context.inventory.clear_cache()
        if every and context.steps % every == 0 and not self._is_watching:
            self._send("check", False)
        if not (
            self._is_watching or self._probes.listening("gradients") or context.compiled
        ):  # dynamo would see the change
            self._gradient_hooks.close()

    def end_watch(self) -> None:
        self._is_watching = False
        self._close_window()
        self._probes.tell_limits(self._hidden_ops())
        self._send("verdict")
        checks_on = self._context.run.options.check_every > 0
        self._probes.keep(p for p in self._probes.probes if p.outlasts or (p.is_light and checks_on))
        if not (self._probes.listening("gradients") or self._context.compiled):
            self._gradient_hooks.close()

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
        elif any(probe.wants_update for probe in self._probes.listening("update")):
            self._send("update", optimizer)

    def after_update(self, optimizer: Any) -> None:
        if self._updating == id(optimizer):
            self._updating = None
            if id(optimizer) in self._adopted:
                self._supervisor.on_step(optimizer)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_watched_update(self, optimizer: Any, event: str, *args: Any) -> None:
        self.pause()
        if self._is_ours(optimizer):
            self.ensure_first_update()
            self._send(event, *args)

    def _is_ours(self, optimizer: Any) -> bool:
        """An optimizer that the framework never got counts if it holds our parameters, or if there is no other."""
        inventory = self._context.inventory
        if optimizer not in inventory.optimizers and self._saw_backward:
            try:
                ours = {id(held.tensor) for held in inventory.held}
                unmanaged = all(id(known) in self._adopted for known in inventory.optimizers)
                if unmanaged or any(id(p) in ours for group in optimizer.param_groups for p in group["params"]):
                    inventory.add_optimizer(optimizer)
                    if unmanaged and not self._context.run.settings.runs_loop:
                        self._adopted.add(id(optimizer))
            except Exception as error:
                self._sink.failed([Model], error)
            inventory.clear_cache()
        return optimizer in inventory.optimizers

    @contextmanager
    def _around_backward(self, outputs: Any, trains: bool) -> Iterator[None]:
        if self._in_backward:  # reentrant checkpointing
            yield
            return
        loss, self._unscaled_loss = self._unscaled_loss, None
        if trains:
            self.pause()
            if self._is_watching and outputs and isinstance(outputs[0], torch.Tensor):
                self._send("backward", outputs[0] if loss is None else loss)
        self._in_backward = True
        try:
            with self._window.suspended() if self._window else nullcontext():
                yield
        finally:
            self._in_backward = False
        if trains:
            self._send("gradients")
            if not self._saw_backward:
                self._saw_backward = True
                self._supervisor.on_first_gradients()
            if self._window and self._context.scaler is not None:
                self._window.set_open(True)  # to see who touches the gradients before the scaler does

    def _on_scale(self, scaler: Any, outputs: Any) -> None:
        if self._is_watching and isinstance(outputs, torch.Tensor):
            self._unscaled_loss = outputs
        if self._context.scaler is None:
            self._follow_scaler(scaler)

    def _follow_scaler(self, scaler: Any) -> None:
        if scaler is not None and scaler.is_enabled():
            self._context.scaler = scaler
            for method in ("unscale_", "step"):
                self._gradient_hooks.callback(intercept_on(scaler, method, self._unscale))

    def _unscale(self, proceed: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._before_watched_update(optimizer, "unscale") if self._is_watching else self._send("unscale")
        return proceed(optimizer, *args, **kwargs)

    def _on_op(self, op: Op) -> None:
        self._context.compiled = self._window is not None and self._window.saw_compiled_code
        with without_function_modes():
            self._probes.send("op", op, op=op.name)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _send(self, event: str, *args: Any) -> None:
        """Out of sight of the tracer, of autograd, and of the user's function modes and tensor subclasses."""
        if self._probes.listening(event):
            with self._window.tracer.aside(from_all=True) if self._window else nullcontext(), untracked():
                self._probes.send(event, *args)
            self._context.inventory.clear_cache()

    @contextmanager
    def _needed_for(self, *needs: Need) -> Iterator[None]:
        try:
            yield
        except (AttributeError, ImportError) as error:
            self._missing |= dict.fromkeys(needs, f"torch {torch.__version__} lacks a name that this needs ({error})")

    def _close_window(self) -> None:
        if self._window:
            self._context.compiled, self._context.partial = self._window.saw_compiled_code, self._window.ran_out
            self._window.close()
        self._window, self._unscaled_loss, self._context.modules = None, None, {}

    def _hidden_ops(self) -> str | None:
        if self._context.compiled and not SUITS_COMPILE:
            return "this torch cannot show the ops of a run that compiles; torch 2.13 can"
        if self._context.compiled:
            return "the ops and modules inside compiled code cannot be seen"
        return "a step had more ops than are watched" if self._context.partial else None
