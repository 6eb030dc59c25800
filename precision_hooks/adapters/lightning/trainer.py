"""One call of a Trainer's `fit`, `validate`, `test` or `predict`, under a guard."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn

from ...facts import Change, Settings, Wording
from ...guard.guard import Guard, Host
from ...options import Options
from ...policy.matmul import current_level
from ...report import Finding, Report
from .. import launched
from ..callbacks import modules_of
from . import loggers, plugins

_WORDING = Wording(
    clip="clip in on_before_optimizer_step, after calling the scaler's unscale_ if the optimizer is fused",
)


class TrainerStage(Host):
    def __init__(self, trainer: Any, options: Options, previous: Report | None) -> None:
        self._trainer: Any = weakref.proxy(trainer)
        self._options = options
        self._first_step = self._global_step = 0
        self.is_checked = False
        self.guard = Guard(options, self, previous=previous)
        self.guard.on_start(lambda: self._attach(trainer))

    def _attach(self, trainer: Any) -> None:
        is_users = trainer._accelerator_connector._precision_plugin_flag is not None
        if new := plugins.plugin_to_apply(self._options, self.settings(), trainer, trainer.precision_plugin, is_users):
            trainer.strategy.precision_plugin = new
        plugin = trainer.precision_plugin
        plugins.follow(self.guard, self._options, trainer.strategy, plugin, lambda: self._trainer.training)
        self.guard.lifetime.intercept_on(plugin, "convert_module", self._convert_module)
        self.guard.lifetime.intercept_on(plugin, "module_init_context", self._module_init_context)

    def check(self, level_before_spawn: str | None) -> None:
        """The model is converted and wrapped."""
        if self.is_checked:
            return
        self.is_checked = True
        launched.note_guarded()
        if level_before_spawn not in (None, "highest") and current_level() == "highest":
            self.guard.on_fact(Change("spawn", str(level_before_spawn), "highest", 0))
        optimizers = self._trainer.optimizers if self._trainer.state.fn == "fit" else []
        self.guard.on_prepared([self._trainer.strategy.model], optimizers, on_all_ranks=True)

    def train(self) -> None:
        self._first_step = self._global_step = self._trainer.global_step
        self.guard.on_train_start(self._trainer.optimizers)  # a search for the learning rate may have built new ones

    def batch_ended(self) -> None:
        self.guard.on_batch_end()
        if (step := self._trainer.global_step) != self._global_step:
            self._global_step = step
            self.guard.on_step()

    # The guard's host

    def settings(self) -> Settings:
        trainer = self._trainer
        flag = trainer._accelerator_connector._precision_flag  # it alone remembers what the Trainer was asked for
        more = {
            "wording": _WORDING,
            "runs_loop": True,
            "steps_before": self._first_step,
            "accumulation": trainer.accumulate_grad_batches,
        }
        return plugins.read_settings("Trainer", flag, trainer.precision_plugin, trainer.strategy, **more)

    def scaler(self) -> Any:
        return getattr(self._trainer.precision_plugin, "scaler", None)

    def autocast(self) -> str:
        return str(self._trainer.strategy.precision_plugin.precision)

    def other_modules(self) -> Mapping[str, nn.Module]:
        return modules_of(self._trainer.callbacks)

    def log(self, findings: Mapping[Finding, str], step: int) -> None:
        step = getattr(self._trainer.fit_loop.epoch_loop, "_batches_that_stepped", self._trainer.global_step)
        loggers.log_findings(self._trainer.loggers, findings, step)

    def log_metrics(self, values: Mapping[str, float], step: int) -> None:
        loggers.log_metrics(self._trainer.loggers, values, step)

    # The plugin's methods

    def _convert_module(self, proceed: Callable[[nn.Module], nn.Module], module: nn.Module) -> nn.Module:
        with self.guard.casting(module, engine=plugins.engine_of(self._trainer.strategy)):
            converted = proceed(module)
        if not self.is_checked:
            self.guard.on_wrapping([converted])
        return converted

    @contextmanager
    def _module_init_context(self, proceed: Callable[[], Any]) -> Iterator[None]:
        """`-true` builds `configure_model`'s modules in 16 bits. Kept ones must be float32 before a resume."""
        with proceed():
            yield
        self.guard.on_built(self._trainer.lightning_module, engine=plugins.engine_of(self._trainer.strategy))
