"""One call of a Trainer's `fit`, `validate`, `test` or `predict`, under a guard."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from ...compat.patching import intercept_on
from ...facts import Change, Settings
from ...guard.guard import Guard
from ...options import Options
from ...policy.matmul import current_level
from ...report import Finding, Report
from .. import launch
from . import plugins


class TrainerStage:
    def __init__(self, trainer: Any, options: Options, previous: Guard | None) -> None:
        self._trainer: Any = weakref.proxy(trainer)
        self.is_checked = False
        self._global_step = 0
        self.guard = guard = Guard(options, self, previous=previous)
        guard.start()
        with guard.shield():
            is_users = _connector(trainer)._precision_plugin_flag is not None
            plugins.apply_precision(guard, trainer, trainer.precision_plugin, is_users=is_users, install=self._install)
            plugins.apply_fsdp_dtypes(guard, trainer.strategy)
            plugin = trainer.precision_plugin
            plugins.follow_plugin(guard, plugin, lambda: self._trainer.training)
            guard.undo.callback(intercept_on(plugin, "convert_module", self._convert_module))
            if options.keep_fp32:
                guard.undo.callback(intercept_on(plugin, "module_init_context", self._module_init_context))

    def check(self, level_before_spawn: str | None) -> None:
        """The model is converted and wrapped."""
        if self.is_checked:
            return
        self.is_checked = True
        launch.note_guarded()
        lost_level = level_before_spawn not in (None, "highest") and current_level() == "highest"
        if lost_level and self.guard.is_checking and not self.guard.run.options.matmul_precision:
            self.guard.ledger.judge(Change("spawn", str(level_before_spawn), "highest", 0))
        optimizers = self._trainer.optimizers if self._trainer.state.fn == "fit" else []
        self.guard.check([self._trainer.strategy.model], optimizers, together=True, settled=True)

    def train(self) -> None:
        self._global_step = self._trainer.global_step
        for optimizer in self._trainer.optimizers:  # a search for the learning rate may have built new ones
            self.guard.inventory.add_optimizer(optimizer)
        self.guard.train()

    def batch_ended(self) -> None:
        self.guard.batch_ends()
        if (step := self._trainer.global_step) != self._global_step:
            self._global_step = step
            self.guard.step()

    # The guard's host

    def settings(self) -> Settings:
        trainer = self._trainer
        flag, batches = _connector(trainer)._precision_flag, trainer.accumulate_grad_batches
        return plugins.read_settings("lightning", flag, trainer.precision_plugin, trainer.strategy, batches)

    def scaler(self) -> Any:
        return getattr(self._trainer.precision_plugin, "scaler", None)

    def autocast(self) -> str:
        return str(self._trainer.strategy.precision_plugin.precision)

    def other_modules(self) -> Mapping[str, nn.Module]:
        return modules_of(self._trainer.callbacks)

    def publish(self, report: Report, findings: list[Finding]) -> None:
        step = getattr(self._trainer.fit_loop.epoch_loop, "_batches_that_stepped", self._trainer.global_step)
        plugins.log_findings(self._trainer.loggers, report, findings, step)

    def _install(self, plugin: Any) -> None:
        self._trainer.strategy.precision_plugin = plugin

    def _convert_module(self, proceed: Callable[[nn.Module], nn.Module], module: nn.Module) -> nn.Module:
        with self.guard.casting(module, engine_owns_weights=plugins.engine_owns_weights(self._trainer.strategy)):
            converted = proceed(module)
        if not self.is_checked:
            self.guard.before_wrap([converted])
        return converted

    @contextmanager
    def _module_init_context(self, proceed: Callable[[], Any]) -> Iterator[None]:
        """`-true` builds `configure_model`'s modules in 16 bits. Kept ones must be float32 before a resume."""
        with proceed():
            yield
        owned = plugins.engine_owns_weights(self._trainer.strategy)
        self.guard.changes.widen(self._trainer.lightning_module, engine_owns_weights=owned)


def modules_of(callbacks: list[Any]) -> dict[str, nn.Module]:
    """The modules that callbacks hold, directly or in a helper object."""
    found: dict[str, nn.Module] = {}
    for callback in callbacks:
        for key, value in getattr(callback, "__dict__", {}).items():
            is_helper = not isinstance(value, nn.Module | type) and not hasattr(value, "strategy")
            inner = {f"{key}.{k}": v for k, v in getattr(value, "__dict__", {}).items()} if is_helper else {key: value}
            found |= {f"{type(callback).__name__}.{k}": v for k, v in inner.items() if isinstance(v, nn.Module)}
    return found


def _connector(trainer: Any) -> Any:
    """It alone remembers what the Trainer was asked for."""
    return trainer._accelerator_connector
