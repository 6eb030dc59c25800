"""Each `train()` of a `transformers.Trainer` is a run of its own. No hook says that one has begun, or has failed."""

import functools
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any

from ...compat.patching import Lifetime, Shared
from ...guard.lifecycle import GuardPhase
from ...options import Options
from ..callbacks import GuardCallback, leader_of, share_report
from ..handle import GuardHandle
from .run import AcceleratorRun
from .transformers import calling_trainer

_standing: "weakref.WeakKeyDictionary[Any, StandingGuard]" = weakref.WeakKeyDictionary()
_in_call: "weakref.WeakSet[Any]" = weakref.WeakSet()


class StandingGuard:
    """A guard on an Accelerator that lasts until its handle closes, through any number of calls to `train()`."""

    def __init__(self, accelerator: Any, options: Options, *, given: str | None = None, is_applied: bool = False):
        if (replaced := _standing.get(accelerator)) is not None:
            replaced.handle.abandon()
        self.options, self.has_trained = options, False
        self.run = AcceleratorRun(accelerator, options, given=given, is_applied=is_applied)
        TRAINER_CALLS.add(self)
        self.handle: GuardHandle = GuardHandle(self.run.guard, accelerator, self._retire)
        self._owner = weakref.ref(accelerator)
        _standing[accelerator] = self
        self.run.take_over()

    def stand_for(self, run: AcceleratorRun, accelerator: Any) -> None:
        self.run, self._owner, _standing[accelerator] = run, weakref.ref(accelerator), self
        self.handle.start_over(run.guard, accelerator)

    def _retire(self) -> None:
        TRAINER_CALLS.remove(self)
        if (accelerator := self._owner()) is not None and _standing.get(accelerator) is self:
            del _standing[accelerator]


class TrainerCall:
    """Guards one outermost call of a Trainer. Its callback goes before a guard on its Accelerator."""

    def __init__(self, trainer: Any, *, trains: bool, has_prepared: bool = False) -> None:
        self._trainer, self._trains, self._has_prepared = trainer, trains, has_prepared
        self._callback = leader_of(trainer.callback_handler.callbacks, GuardCallback)
        self._standing: StandingGuard | None = None
        self._run: AcceleratorRun | None = None
        self._lifetime = Lifetime()

    def __enter__(self) -> None:
        self._begin()
        _in_call.add(self._trainer)
        self._lifetime.callback(_in_call.discard, self._trainer)
        if self._run:
            self._lifetime.intercept_on(self._trainer, "create_accelerator_and_postprocess", self._move_on)

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._lifetime.close()
        if self._run is None:
            return
        if kind is not None:
            self._run.guard.abort(run_died=True)
        elif self._callback:
            self._run.guard.close()
        else:  # its options hold for the evaluations that follow
            self._run.guard.on_train_end()

    def _begin(self) -> None:
        trainer, callback, accelerator = self._trainer, self._callback, self._trainer.accelerator
        standing = self._standing = _standing.get(accelerator) or self._standing
        if callback:
            previous = callback.report if not self._trains and callback.reports_on(trainer) else None
            run = AcceleratorRun(accelerator, callback.parsed_options(), previous=previous)
            share_report(trainer.callback_handler.callbacks, run.guard.report, trainer)
        elif standing and self._trains:
            is_used = standing.has_trained or standing.run.guard.phase is GuardPhase.CLOSED
            run = AcceleratorRun(accelerator, standing.options) if is_used else standing.run
        else:
            return
        if standing:
            standing.has_trained |= self._trains
            standing.stand_for(run, accelerator)
        self._run = run
        run.follow(trainer)
        if self._trains and not self._has_prepared:
            run.expect_training()
        else:
            run.take_over(with_optimizers=self._trains)

    def _move_on(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A hyperparameter search may build a new Accelerator for each trial, inside `train()`."""
        if self._run:
            self._run.guard.abort()
        _old = self._trainer.accelerator  # its handle would close with it
        result = proceed(*args, **kwargs)
        self._begin()
        return result


def is_in_call(trainer: Any) -> bool:
    return trainer in _in_call


def _call(trains: bool, proceed: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_in_call(trainer) or not (hasattr(trainer, "callback_handler") and hasattr(trainer, "accelerator")):
        return proceed(trainer, *args, **kwargs)
    with TrainerCall(trainer, trains=trains):
        return proceed(trainer, *args, **kwargs)


def _patch(lifetime: Lifetime) -> None:
    def patch(module: Any) -> None:
        for method in ("train", "evaluate", "predict"):
            lifetime.intercept(module.Trainer, method, functools.partial(_call, method == "train"))

    lifetime.when_imported("transformers.trainer", patch)


TRAINER_CALLS: Shared[object] = Shared(_patch)


class TransformersCallback(GuardCallback):
    """The hooks of `PrecisionGuard`. They are needed only where `Trainer.train` never runs."""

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
