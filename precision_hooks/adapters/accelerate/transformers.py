"""What `transformers.Trainer` knows that its Accelerator does not."""

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from ...compat.frames import method_owners
from ...compat.walk import unwrap
from ...facts import Resumed
from ...guard.guard import Guard
from ..callbacks import modules_of
from .checkpoints import load_entry, save_entry
from .trainer_logs import TrainerLogs


def calling_trainer() -> Any:
    """The Trainer whose method is on the stack. Its Accelerator holds no reference to it."""
    cls: Any = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    return next((owner for owner in method_owners() if isinstance(owner, cls)), None) if cls else None


def follow_trainer(guard: Guard, trainer: Any, rank: int, logs: TrainerLogs) -> None:
    """A Trainer has loggers of its own, and writes its checkpoints without `save_state` and that method's hooks."""
    owner = weakref.ref(trainer)

    def load_weights(proceed: Callable[..., Any], checkpoint: str, model: Any = None, **kwargs: Any) -> Any:
        """This comes before `prepare`, and would round what was saved in float32."""
        if model is None and (alive := owner()) is not None:
            guard.on_built(alive.model)
        return proceed(checkpoint, *(() if model is None else (model,)), **kwargs)

    def log(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if (alive := owner()) is None or len(args) != 4:
            return proceed(*args, **kwargs)
        return logs.on_log(guard, alive.callback_handler, proceed, *args, **kwargs)

    def save(proceed: Callable[..., Any], output_dir: str, *args: Any, **kwargs: Any) -> Any:
        if rank == 0:
            save_entry(guard, output_dir)
        return proceed(output_dir, *args, **kwargs)

    def load(proceed: Callable[..., Any], checkpoint: str | None, *args: Any, **kwargs: Any) -> Any:
        if checkpoint is not None:
            load_entry(guard, checkpoint)
        return proceed(checkpoint, *args, **kwargs)

    def predict(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        guard.on_evaluation_batch_start(min(next(batches), 1))
        result = None
        try:
            result = proceed(*args, **kwargs)
            return result
        except Exception as error:
            guard.explain(error)
            raise
        finally:
            guard.on_evaluation_batch_end(result)

    def evaluate(proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = proceed(*args, **kwargs)
        guard.on_evaluation_end()
        return result

    batches = itertools.count()
    with guard.protect(Resumed):
        guard.lifetime.intercept_on(trainer, "_load_from_checkpoint", load_weights)
    if guard.is_checking:
        guard.lifetime.intercept_on(trainer, "prediction_step", predict)
        guard.lifetime.intercept_on(trainer, "evaluation_loop", evaluate)
        if hasattr(trainer, "callback_handler"):  # or else it is still being built
            guard.lifetime.intercept_on(trainer.callback_handler, "on_log", log)
        with guard.protect(Resumed):
            guard.lifetime.intercept_on(trainer, "_save_optimizer_and_scheduler", save)
            guard.lifetime.intercept_on(trainer, "_load_optimizer_and_scheduler", load)


def modules_of_callbacks(trainer: Any) -> dict[str, nn.Module]:
    return modules_of(trainer.callback_handler.callbacks) if trainer is not None else {}


def unprepared_model(trainer: Any, accelerator: Any) -> list[nn.Module]:
    """A Trainer that wraps its model by itself, as in `nn.DataParallel`, prepares only the optimizer."""
    if trainer is None or any(unwrap(model) is unwrap(trainer.model) for model in accelerator._models):
        return []
    return [trainer.model_wrapped if unwrap(trainer.model_wrapped) is unwrap(trainer.model) else trainer.model]
