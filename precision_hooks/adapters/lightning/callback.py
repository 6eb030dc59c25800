"""`PrecisionGuard`, the callback for Lightning's Trainers and for Fabric."""

import inspect
import os
import weakref
from typing import Any

from ...compat.patching import when_imported
from ...errors import PrecisionError
from ...guard.console import say
from ...guard.guard import CHECKPOINT_KEY, Guard
from ...options import OPTIONS
from ...policy.matmul import current_level
from ...report import Report
from .. import launched
from .fabric import FabricCallback, FabricPatcher, FabricRun, run_of
from .trainer import TrainerStage


class _Base:
    """`object` cannot be replaced as a base class, and this can."""


class PrecisionGuard(_Base):
    """Checks that the precision you asked for is the one you get. docs/options.md describes the options.

    `report` holds what was found in the latest run.
    """

    def __init__(self, **options: Any) -> None:
        launched.options_over(options := {name: _lasting(value) for name, value in options.items()})
        self.report = Report()
        self._options = options
        self._stage: TrainerStage | None = None
        self._last: tuple[weakref.ref[Any], Guard] | None = None
        self._fabric: FabricRun | None = None
        self._origin = (os.getpid(), current_level())
        _patcher.wait_for(self)

    def close(self) -> None:
        """End a Fabric run, which has no end of its own. A Trainer's run needs no call."""
        _patcher.release(self)
        if self._fabric is not None:
            self._fabric.handle.close()

    def __getstate__(self) -> dict[str, Any]:
        origin = (os.getpid(), current_level())
        return {**vars(self), "_stage": None, "_last": None, "_fabric": None, "_origin": origin}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _patcher.wait_for(self)

    # The Trainer's hooks

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _patcher.release(self)
        self._abandon()
        if _leader(trainer.callbacks) is self:
            goes_on = stage != "fit" and self._last is not None and self._last[0]() is trainer
            previous = self.report if goes_on else None
            try:
                self._stage = TrainerStage(trainer, launched.options_over(self._options), previous)
            except PrecisionError:
                raise
            except Exception as error:
                self.report = Report(not_checked=[f"every rule: this Trainer cannot be read: {error!r}"])
                say(f"precision_hooks: not checked: {self.report.not_checked[0]}")

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if stage := self._stage:
            self.report, self._last = stage.guard.report, (weakref.ref(trainer), stage.guard)
            for other in trainer.callbacks:
                if isinstance(other, PrecisionGuard):
                    other.report = self.report
            pid, level = self._origin
            stage.check(level if pid == os.getppid() else None)

    on_validation_start = on_test_start = on_predict_start = on_fit_start

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._stage:
            self._stage.train()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if self._stage:
            self._stage.guard.on_batch_loaded(batch)
            self._stage.guard.on_batch_start()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._stage:
            self._stage.batch_ended()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._stage:
            self._stage.guard.on_batch_end()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self._stage:
            self._stage.guard.on_train_end()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        ended, self._stage = self._stage, None
        for lent in ("log", "log_dict"):  # Lightning's, bound to the model: keeping the guard would keep that alive
            self.__dict__.pop(lent, None)
        if ended and ended.is_checked:
            ended.guard.close()
        elif ended:  # a Tuner's trial, from which the callbacks were taken out
            ended.guard.abort()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._abandon(run_died=True)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._last and self._last[0]() is trainer and (entry := self._last[1].checkpoint_entry()):
            checkpoint[CHECKPOINT_KEY] = entry

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        is_a_tuners = os.path.basename(str(trainer.ckpt_path)).startswith((".lr_find_", ".scale_batch_size_"))
        if self._stage and trainer.state.fn == "fit" and not is_a_tuners:
            self._stage.guard.on_resume(checkpoint.get(CHECKPOINT_KEY))

    def _abandon(self, *, run_died: bool = False) -> None:
        stage, self._stage = self._stage, None
        if stage:
            stage.guard.abort(run_died=run_died)


class LaunchedGuard(PrecisionGuard):
    """The one that `precision-hooks run` adds. It yields to the script's own."""


def _leader(callbacks: list[Any]) -> PrecisionGuard | None:
    """One guard runs per Trainer or Fabric."""
    guards = [callback for callback in callbacks if isinstance(callback, PrecisionGuard)]
    return min(guards, key=lambda guard: isinstance(guard, LaunchedGuard), default=None)


def _fabric_run(fabric: Any) -> FabricRun | None:
    """Fabric calls any method of a callback that the loop names, with any arguments. So the guards leave its list."""
    if (leader := _leader(callbacks := getattr(fabric, "_callbacks", []))) is not None:
        if leader._fabric is not None:
            leader._fabric.handle.abandon()
        run = leader._fabric = FabricRun(fabric, launched.options_over(leader._options))
        leader.report = run.guard.report
        fabric._callbacks = [c for c in callbacks if not isinstance(c, PrecisionGuard)] + [FabricCallback(run, leader)]
    return run_of(fabric)


def _inherit(module: Any) -> None:
    """Each Trainer and each CLI wants its own package's `Callback`. Importing a package would reset its log level."""
    PrecisionGuard.__bases__ = (*PrecisionGuard.__bases__, module.Callback)


def _lasting(value: Any) -> Any:
    """Options are parsed again for each run, so a generator would be empty by then."""
    return list(value) if hasattr(value, "__next__") else value


def _signature() -> inspect.Signature:
    """What LightningCLI and `help` see."""
    named = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option["accepts"] | None)
        for name, option in OPTIONS.items()
    ]
    return inspect.Signature([inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD), *named])


PrecisionGuard.__init__.__signature__ = _signature()  # type: ignore[attr-defined]
PrecisionGuard.__init__.__annotations__ = {p.name: p.annotation for p in list(_signature().parameters.values())[1:]}
PrecisionGuard.__module__ = "precision_hooks"  # the path that configs and pickles store
_patcher = FabricPatcher(_fabric_run)
for _package in ("lightning.pytorch", "pytorch_lightning"):
    when_imported(f"{_package}.callbacks.callback", _inherit)
