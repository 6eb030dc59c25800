"""Fabric. Its callbacks hear of a model only after the cast, so its set-up methods are wrapped instead."""

import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ...compat.patching import intercept, intercept_on
from ...compat.walk import unwrap
from ...facts import Settings
from ...guard.guard import Guard
from ...options import Options
from ...report import Finding, Report
from .. import launch
from ..handle import GuardHandle
from . import plugins
from .trainer import modules_of

Finder = Callable[[Any], "FabricRun | None"]


class FabricPatcher:
    """Keeps Fabric's set-up methods wrapped for as long as some callback may be given to a Fabric."""

    def __init__(self, find: Finder) -> None:
        self._find = find
        self._waiting: dict[int, weakref.finalize[..., Any]] = {}
        self._patched: set[type] = set()
        self._undo = ExitStack()

    def wait_for(self, callback: object) -> None:
        if id(callback) not in self._waiting:
            self._waiting[id(callback)] = weakref.finalize(callback, self._forget, id(callback))
        for name in ("lightning.fabric", "lightning_fabric"):
            if (cls := getattr(sys.modules.get(name), "Fabric", None)) and cls not in self._patched:
                self._patched.add(cls)
                self._undo.callback(intercept(cls, "init_module", self._begin))
                for method in ("setup", "setup_module", "setup_optimizers"):
                    self._undo.callback(intercept(cls, method, self._set_up))

    def release(self, callback: object) -> None:
        if finalizer := self._waiting.get(id(callback)):
            finalizer()

    def _forget(self, key: int) -> None:
        del self._waiting[key]
        if not self._waiting:
            self._undo.close()
            self._patched.clear()

    def _begin(self, proceed: Callable[..., Any], fabric: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._find(fabric)
        return proceed(fabric, *args, **kwargs)

    def _set_up(self, proceed: Callable[..., Any], fabric: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = self._find(fabric)
        result = proceed(fabric, *args, **kwargs)
        if run is not None:
            run.was_set_up(result if isinstance(result, tuple) else (result,))
        return result


class FabricRun:
    def __init__(self, fabric: Any, options: Options) -> None:
        self._fabric: Any = weakref.proxy(fabric)
        self.owner = weakref.ref(fabric)
        self._collective = False
        self.guard = guard = Guard(options, self)
        self.handle = GuardHandle(guard, fabric)
        launch.keep(self.handle)
        guard.start()
        with guard.shield():
            is_users = fabric._connector._precision_instance is not None
            plugins.apply_precision(guard, fabric, fabric.strategy.precision, is_users=is_users, install=self._install)
            plugins.apply_fsdp_dtypes(guard, fabric.strategy)
            plugins.follow_plugin(guard, fabric.strategy.precision, torch.is_grad_enabled)
            guard.undo.callback(intercept_on(fabric.strategy.precision, "convert_module", self._convert_module))
        guard.ledger.skip(["resume-mismatch"], "Fabric does not show its checkpoints to callbacks")

    def was_set_up(self, results: tuple[Any, ...]) -> None:
        models = [result for result in results if isinstance(result, nn.Module)]
        optimizers = [result.optimizer for result in results if isinstance(result, torch.optim.Optimizer)]  # type: ignore[attr-defined]
        launch.note_guarded()
        together, self._collective = self._collective, False
        self.guard.check(models, optimizers, together=together, settled=False)
        self.guard.train()
        for model in models if self.guard.changes.op_lists else ():
            self.guard.changes.op_lists.follow(model)  # type: ignore[union-attr]

    # The guard's host

    def settings(self) -> Settings:
        strategy = self._fabric.strategy
        return plugins.read_settings("fabric", self._fabric._connector._precision_input, strategy.precision, strategy)

    def scaler(self) -> Any:
        return getattr(self._fabric.strategy.precision, "scaler", None)

    def autocast(self) -> str:
        return str(self._fabric.strategy.precision.precision)

    def other_modules(self) -> Mapping[str, nn.Module]:
        return modules_of(self._fabric._callbacks) if self.owner() else {}

    def publish(self, report: Report, findings: list[Finding]) -> None:
        plugins.log_findings(self._fabric.loggers if self.owner() else [], report, findings, self.guard.steps)

    def _install(self, plugin: Any) -> None:
        self._fabric.strategy.precision = self._fabric._precision = plugin

    def _convert_module(self, proceed: Callable[[nn.Module], nn.Module], module: nn.Module) -> nn.Module:
        owned = plugins.engine_owns_weights(self._fabric.strategy)
        with self.guard.casting(module, engine_owns_weights=owned):
            converted = proceed(module)
        self._collective = owned or any(p.requires_grad for p in unwrap(converted).parameters())
        if self._collective:
            self.guard.before_wrap([converted])
        return converted
