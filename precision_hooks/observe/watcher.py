"""The one mechanism that watches training. It turns torch's own events into calls on the probes."""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import torch

from ..compat.events import BACKWARD, STEPS
from ..compat.patching import intercept, intercept_on
from ..compat.tensors import untracked
from ..facts import Unchecked
from .probes import PROBES
from .probes.base import Probe, ProbeContext
from .tracer import SUITS_COMPILE, Op
from .window import Window

_LAZY_DEVICES = ("xla", "hpu")
_OP_RULES = ("precision-ignored", "integers-rounded", "low-precision-loss", "step-under-autocast", "non-finite")


class Supervisor(Protocol):
    """The guard, as the watch sees it. All but `failed` may raise."""

    def failed(self, rules: Iterable[str], error: Exception) -> None: ...

    def first_gradients(self) -> None: ...

    def first_update(self) -> None: ...

    def stepped_by_hand(self, optimizer: Any) -> None:
        """An optimizer that the framework does not manage has stepped."""


class Watch:
    def __init__(self, context: ProbeContext, supervisor: Supervisor) -> None:
        self.context = context
        self.saw_backward = False
        self._supervisor = supervisor
        self._probes: list[Probe] = []
        self._listeners: dict[tuple[str, str], list[Probe]] = {}
        self._window: Window | None = None
        self._gradient_hooks, self._step_hooks = ExitStack(), ExitStack()
        self._unscaled_loss: torch.Tensor | None = None
        self._in_backward = self._updated = False
        self._updating: int | None = None
        self._adopted: set[int] = set()
        self.is_early = True

    def start(self) -> None:
        self._step_hooks.callback(STEPS.add(self))
        self._gradient_hooks.callback(BACKWARD.add(self._run_engine))
        self._gradient_hooks.callback(intercept(torch.amp.GradScaler, "scale", self._scale))
        self._adopt(self.context.surroundings.scaler())
        if self.context.run.options.watch_steps > 0 and self.context.run.settings.device.type not in _LAZY_DEVICES:
            self._window = Window(self._on_op)
            self._step_hooks.callback(self._window.close)

    def models_changed(self) -> None:
        if self._window:
            self._window.modules = self.context.modules = self.context.inventory.modules
        if not self.saw_backward and not self.context.steps:
            self._use(probe for cls in PROBES if (probe := self._create(cls)))

    def stop(self) -> None:
        self._close_window()
        self._gradient_hooks.close()
        self._step_hooks.close()
        self._use([])

    # Events from the framework

    def batch_begins(self) -> None:
        if self._window:
            self._window.open_for_batch()

    def batch_cast(self, before: object, after: object) -> None:
        if self._window:
            self._send("batch_cast", before, after)

    def pause(self) -> None:
        if self._window:
            self._window.set_open(False)

    def step_ended(self) -> None:
        context, options = self.context, self.context.run.options
        context.steps += 1
        self._updating = None
        if self._window:
            self._window.next_step()
            self._send("step")
        self._send_lightly("tick")
        if options.check_every and context.steps % options.check_every == 0 and not self._window:
            self._send("check", False)
        if self.is_early and context.steps >= options.watch_steps:
            self.conclude()

    def expect_batch(self) -> None:
        """For frameworks that do not say when a batch begins."""
        if self._window:
            self._window.open_ahead()

    def conclude(self) -> None:
        """End the watched steps."""
        if self.is_early:
            self.is_early = False
            self._tell_limits()
            self._close_window()
            self._send("verdict")
            checks_on = self.context.run.options.check_every > 0
            self._use(probe for probe in self._probes if probe.outlasts or (probe.is_light and checks_on))

    def finish(self) -> None:
        self.conclude()
        self._send("check", True)

    # Events from torch

    def before_update(self, optimizer: Any) -> None:
        if self._updating == (key := id(optimizer)):  # a second call of the closure, or `super().step()`
            return
        self._updating = key
        if self.is_early:
            self._before_early_update(optimizer)
            return
        for probe in self._listening("update"):
            if probe.wants_update:
                self._send("update", optimizer)
                break

    def after_update(self, optimizer: Any) -> None:
        if self._updating == id(optimizer):
            self._updating = None
            if id(optimizer) in self._adopted:
                self._supervisor.stepped_by_hand(optimizer)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_early_update(self, optimizer: Any) -> None:
        self.pause()
        if self._is_ours(optimizer):
            self.updated()
            self._send("update", optimizer)

    def _is_ours(self, optimizer: Any) -> bool:
        """An optimizer that the framework never got counts if it holds our parameters, or if there is no other."""
        inventory = self.context.inventory
        if optimizer not in inventory.optimizers and self.saw_backward:
            try:
                ours = {id(held.tensor) for held in inventory.held}
                unmanaged = all(id(known) in self._adopted for known in inventory.optimizers)
                if unmanaged or any(id(p) in ours for group in optimizer.param_groups for p in group["params"]):
                    inventory.add_optimizer(optimizer)
                    if unmanaged and self.context.run.settings.framework != "lightning":
                        self._adopted.add(id(optimizer))
            except Exception as error:
                self._supervisor.failed(["param-dtype"], error)
            inventory.clear_cache()
        return optimizer in inventory.optimizers

    def updated(self) -> None:
        """Once, just before the first update; or at the end of the first step, if no update showed."""
        if not self._updated:
            self._updated = True
            self._supervisor.first_update()

    @contextmanager
    def _run_engine(self, outputs: Any, trains: bool) -> Any:
        if self._in_backward:  # reentrant checkpointing
            yield
            return
        loss, self._unscaled_loss = self._unscaled_loss, None
        if trains:
            self.pause()
            if self._window and outputs and isinstance(outputs[0], torch.Tensor):
                self._send("backward", outputs[0] if loss is None else loss)
        self._in_backward = True
        try:
            with self._window.suspended() if self._window else nullcontext():
                yield
        finally:
            self._in_backward = False
        if trains:
            self._send("gradients")
            if not self.saw_backward:
                self.saw_backward = True
                self._supervisor.first_gradients()
            if self._window and self.context.scaler is not None:
                self._window.set_open(True)  # to see who touches the gradients before the scaler does

    def _scale(self, proceed: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        if self._window and isinstance(outputs, torch.Tensor) and not torch.compiler.is_compiling():
            self._unscaled_loss = outputs
        if self.context.scaler is None and not torch.compiler.is_compiling():
            self._adopt(scaler)
        return proceed(scaler, outputs)

    def _adopt(self, scaler: Any) -> None:
        if scaler is not None and scaler.is_enabled():
            self.context.scaler = scaler
            for method in ("unscale_", "step"):
                self._gradient_hooks.callback(intercept_on(scaler, method, self._unscale))

    def _unscale(self, proceed: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self.pause()
            if self.is_early and self._is_ours(optimizer):
                self.updated()
            self._send("unscale")
        return proceed(optimizer, *args, **kwargs)

    def _on_op(self, op: Op) -> None:
        self.context.compiled = self._window is not None and self._window.saw_compiled_code
        with torch._C.DisableTorchFunction():
            for probe in self._listening("op", op.name):
                try:
                    probe.op(op)
                except Exception as error:
                    self._drop(probe, error)

    # The probes

    def _create(self, cls: type[Probe]) -> Probe | None:
        run = self.context.run
        is_off = all(run.options.severity.get(rule) == "off" for rule in cls.rules) and not cls.names_the_run
        if is_off or not (self._window or (cls.is_light and run.settings.device.type not in _LAZY_DEVICES)):
            return None
        if run.engine and (reason := cls.blind_under.get(run.engine.name)):
            self.context.tell(Unchecked(cls.rules, reason))
            return None
        try:
            return cls(self.context)
        except Exception as error:
            self._supervisor.failed(cls.rules, error)
            return None

    def _use(self, probes: Iterable[Probe]) -> None:
        self._probes = [probe for probe in probes if not probe.done]
        self._listeners = {}
        if not (self.is_early or self._listening("gradients") or self.context.compiled):  # dynamo would see the change
            self._gradient_hooks.close()

    def _listening(self, event: str, op: str = "") -> list[Probe]:
        if (found := self._listeners.get((event, op))) is None:
            answering = (p for p in self._probes if getattr(type(p), event) is not getattr(Probe, event))
            found = self._listeners[event, op] = [probe for probe in answering if not op or op in probe.ops]
        return found

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _send(self, event: str, *args: Any) -> None:
        """Out of sight of the tracer, of autograd, and of the user's function modes and tensor subclasses."""
        if self._listening(event):
            with self._window.suspended() if self._window else nullcontext(), untracked():
                self._send_lightly(event, *args)

    def _send_lightly(self, event: str, *args: Any) -> None:
        for probe in self._listening(event):
            try:
                getattr(probe, event)(*args)
            except Exception as error:
                self._drop(probe, error)
            if probe.done:
                self._use(self._probes)
        self.context.inventory.clear_cache()

    def _drop(self, probe: Probe, error: Exception) -> None:
        probe.done = True
        self._use(self._probes)
        self._supervisor.failed(probe.rules, error)

    def _close_window(self) -> None:
        if self._window:
            self.context.compiled, self.context.partial = self._window.saw_compiled_code, self._window.ran_out
            self._window.close()
        self._window, self._unscaled_loss, self.context.modules = None, None, {}

    def _tell_limits(self) -> None:
        tell = functools.partial(_unchecked, self.context)
        watched = tuple(dict.fromkeys(rule for cls in PROBES if not cls.is_light for rule in cls.rules))
        if (device := self.context.run.settings.device.type) in _LAZY_DEVICES:
            tell([rule for cls in PROBES for rule in cls.rules], f"on {device}, reading a value would split the graph")
        elif self._window is None:
            tell(watched, "watch_steps is 0, so no step was watched")
        elif self._window.saw_compiled_code and not SUITS_COMPILE:
            tell(_OP_RULES, "this torch cannot show the ops of a run that compiles; torch 2.13 can")
        elif self._window.saw_compiled_code:
            tell(_OP_RULES, "the ops and modules inside compiled code cannot be seen")
        elif self._window.ran_out:
            tell(_OP_RULES, "a step had more ops than are watched")


def _unchecked(context: ProbeContext, rules: Iterable[str], reason: str) -> None:
    context.tell(Unchecked(tuple(dict.fromkeys(rules)), reason))
