"""The hooks of `PrecisionGuard` for Lightning's Trainers, and its place among a Fabric's callbacks."""

import os
from typing import Any

from ...errors import PrecisionError
from ...guard.console import say
from ...guard.guard import CHECKPOINT_KEY, Guard
from ...policy.matmul import current_level
from ...report import Report
from ..callbacks import GuardCallback, leader_of, share_report
from .fabric import FabricCallback, FabricPatcher, FabricRun, run_of
from .trainer import TrainerStage


class LightningCallback(GuardCallback):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._stage: TrainerStage | None = None
        self._guard: Guard | None = None  # of the latest stage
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
        return {**vars(self), "_stage": None, "_guard": None, "_owner": None, "_fabric": None, "_origin": origin}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _patcher.wait_for(self)

    # The Trainer's hooks

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _patcher.release(self)
        self.abandon()
        if leader_of(trainer.callbacks, LightningCallback) is self:
            previous = self.report if stage != "fit" and self.reports_on(trainer) else None
            try:
                self._stage = TrainerStage(trainer, self.parsed_options(), previous)
            except PrecisionError:
                raise
            except Exception as error:
                self.report = Report(not_checked=[f"every rule: this Trainer cannot be read: {error!r}"])
                say(f"precision_hooks: not checked: {self.report.not_checked[0]}")

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if stage := self._stage:
            self._guard = stage.guard
            share_report(trainer.callbacks, stage.guard.report, trainer)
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

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._stage:
            self._stage.guard.on_evaluation_batch_start((trainer.sanity_checking, dataloader_idx, min(batch_idx, 1)))

    def on_validation_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._stage:
            self._stage.guard.on_evaluation_batch_end(outputs)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self._stage:
            self._stage.guard.on_evaluation_end()

    on_test_batch_start = on_predict_batch_start = on_validation_batch_start
    on_test_batch_end = on_predict_batch_end = on_validation_batch_end

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        if self._stage:
            self._stage.guard.on_batch_end()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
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
        self.abandon(run_died=True)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._guard and self.reports_on(trainer) and (entry := self._guard.checkpoint_entry()):
            checkpoint[CHECKPOINT_KEY] = entry

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        is_a_tuners = os.path.basename(str(trainer.ckpt_path)).startswith((".lr_find_", ".scale_batch_size_"))
        if self._stage and trainer.state.fn == "fit" and not is_a_tuners:
            self._stage.guard.on_resume(checkpoint.get(CHECKPOINT_KEY))

    def abandon(self, *, run_died: bool = False) -> None:
        """Put everything back, and judge nothing more."""
        stage, self._stage = self._stage, None
        if stage:
            stage.guard.abort(run_died=run_died)
        if self._fabric is not None:
            self._fabric.handle.abandon(run_died=run_died)


def _fabric_run(fabric: Any) -> FabricRun | None:
    """Fabric calls any method of a callback that the loop names, with any arguments. So the guards leave its list."""
    callbacks = getattr(fabric, "_callbacks", [])
    if (leader := leader_of(callbacks, LightningCallback)) is not None:
        leader.abandon()
        run = leader._fabric = FabricRun(fabric, leader.parsed_options())
        leader.report = run.guard.report
        fabric._callbacks = [c for c in callbacks if not isinstance(c, GuardCallback)] + [FabricCallback(run, leader)]
    return run_of(fabric)


_patcher = FabricPatcher(_fabric_run)
