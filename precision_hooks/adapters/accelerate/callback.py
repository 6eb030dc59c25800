"""The hooks of `PrecisionGuard` for `transformers.Trainer`. They are needed only where `Trainer.train` never runs."""

from typing import Any

from ..callbacks import GuardCallback, leader_of
from .trainer_calls import TrainerCall, is_in_call
from .transformers import calling_trainer


class TransformersCallback(GuardCallback):
    _own_loop: TrainerCall | None = None

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        """A subclass may bring a `train` of its own. Then the guard starts here, after the model is wrapped."""
        if self._own_loop is not None:  # the last one died
            vars(self).pop("_own_loop").__exit__(Exception, None, None)
        trainer = calling_trainer()
        if trainer and not is_in_call(trainer) and leader_of(trainer.callback_handler.callbacks, GuardCallback) is self:
            call = TrainerCall(trainer, trains=True, has_prepared=True)
            call.__enter__()
            self._own_loop = call

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if self._own_loop is not None:
            vars(self).pop("_own_loop").__exit__(None, None, None)
