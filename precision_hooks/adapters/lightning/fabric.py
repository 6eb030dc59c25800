"""Fabric. Its callbacks hear of a model only after the cast, so its set-up methods are wrapped instead."""

import copy
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ...compat.patching import Lifetime, Shared
from ...compat.walk import unwrap
from ...facts import Resumed, Settings, Unchecked, Wording
from ...guard.guard import Guard, Host
from ...options import Options
from ...report import Finding
from .. import launched
from ..callbacks import modules_of
from ..handle import GuardHandle, autocast_advice
from . import loggers, plugins

_WORDING = Wording(
    autocast=autocast_advice("fabric"),
    clip="clip with fabric.clip_gradients(model, optimizer, ...), which unscales first",
)


class FabricPatcher:
    """Keeps Fabric's set-up methods wrapped for as long as some callback may be given to a Fabric."""

    def __init__(self, find: Callable[[Any], "FabricRun | None"]) -> None:
        self._find = find
        self._waiting: weakref.WeakKeyDictionary[Any, Callable[[], object]] = weakref.WeakKeyDictionary()
        self._patches: Shared[object] = Shared(self._patch)

    def wait_for(self, callback: object) -> None:
        self.release(callback)
        self._waiting[callback] = self._patches.keep_for(callback)

    def release(self, callback: object) -> None:
        self._waiting.pop(callback, lambda: None)()

    def _patch(self, lifetime: Lifetime) -> None:
        def patch(module: Any) -> None:
            for method in ("init_module", "setup", "setup_module", "setup_optimizers"):
                lifetime.intercept(module.Fabric, method, self._set_up)
            lifetime.intercept(module.Fabric, "call", self._call)

        for package in ("lightning.fabric", "lightning_fabric"):
            lifetime.when_imported(f"{package}.fabric", patch)

    def _call(self, proceed: Callable[..., Any], fabric: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A hook may come before `launch`, when it is too early to start a run. It must not reach the guard."""
        others = [callback for callback in fabric._callbacks if id(callback) not in map(id, self._waiting)]
        if len(others) < len(fabric._callbacks):
            fabric = copy.copy(fabric)
            fabric._callbacks = others
        return proceed(fabric, *args, **kwargs)

    def _set_up(self, proceed: Callable[..., Any], fabric: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = self._find(fabric)
        result = proceed(fabric, *args, **kwargs)
        if run is not None:
            run.was_set_up(result if isinstance(result, tuple) else (result,))
        return result


class FabricCallback:
    """What stands for the guard among a Fabric's callbacks."""

    def __init__(self, run: "FabricRun", owner: object) -> None:
        self._run, self._owner = run, owner  # the patches last as long as the owner does

    def __reduce__(self) -> Any:
        """A copy of the Fabric gets a copy of the guard, which starts a run of its own."""
        return copy.copy, (self._owner,)

    def on_after_optimizer_step(self, *args: Any, optimizer: Any = None, **kwargs: Any) -> None:
        if isinstance(optimizer, torch.optim.Optimizer) and "strategy" in kwargs:  # Fabric's own call, not the loop's
            self._run.guard.on_step(optimizer)


def run_of(fabric: Any) -> "FabricRun | None":
    return next((c._run for c in getattr(fabric, "_callbacks", ()) if isinstance(c, FabricCallback)), None)


class FabricRun(Host):
    def __init__(self, fabric: Any, options: Options) -> None:
        self._fabric: Any = weakref.proxy(fabric)
        self.owner = weakref.ref(fabric)
        self._on_all_ranks = False
        self.guard = Guard(options, self)
        self.handle = GuardHandle(self.guard, fabric)
        self.guard.on_start(lambda: self._attach(fabric, options))

    def _attach(self, fabric: Any, options: Options) -> None:
        is_users = fabric._connector._precision_instance is not None
        if new := plugins.plugin_to_apply(options, self.settings(), fabric, fabric.strategy.precision, is_users):
            fabric.strategy.precision = fabric._precision = new
        plugins.follow(self.guard, options, fabric.strategy, fabric.strategy.precision, torch.is_grad_enabled)
        self.guard.lifetime.intercept_on(fabric.strategy.precision, "convert_module", self._convert_module)
        self.guard.lifetime.intercept_on(fabric, "load", self._load)

    def was_set_up(self, results: tuple[Any, ...]) -> None:
        models = [result for result in results if isinstance(result, nn.Module)]
        optimizers = [result.optimizer for result in results if isinstance(result, torch.optim.Optimizer)]  # type: ignore[attr-defined]
        if models or optimizers:
            launched.note_guarded()
            on_all_ranks, self._on_all_ranks = self._on_all_ranks, False
            self.guard.on_prepared(models, optimizers, on_all_ranks=on_all_ranks)

    # The guard's host

    def settings(self) -> Settings:
        strategy, flag = self._fabric.strategy, self._fabric._connector._precision_input
        return plugins.read_settings("Fabric", flag, strategy.precision, strategy, wording=_WORDING)

    def scaler(self) -> Any:
        return getattr(self._fabric.strategy.precision, "scaler", None)

    def autocast(self) -> str:
        return str(self._fabric.strategy.precision.precision)

    def other_modules(self) -> Mapping[str, nn.Module]:
        return modules_of(self._fabric._callbacks) if self.owner() else {}

    def log(self, findings: Mapping[Finding, str], step: int) -> None:
        loggers.log_findings(self._fabric.loggers if self.owner() else [], findings, step)

    def log_metrics(self, values: Mapping[str, float], step: int) -> None:
        loggers.log_metrics(self._fabric.loggers if self.owner() else [], values, step)

    def _load(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.guard.on_fact(Unchecked((Resumed,), "Fabric's checkpoints do not record their precision"))
        return proceed(*args, **kwargs)

    def _convert_module(self, proceed: Callable[[nn.Module], nn.Module], module: nn.Module) -> nn.Module:
        engine = plugins.engine_of(self._fabric.strategy)
        with self.guard.casting(module, engine=engine):
            converted = proceed(module)
        self._on_all_ranks = engine.owns_weights or any(p.requires_grad for p in unwrap(converted).parameters())
        if self._on_all_ranks:
            self.guard.on_wrapping([converted])
        return converted
