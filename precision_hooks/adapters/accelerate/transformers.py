"""What `transformers.Trainer` knows that its Accelerator does not."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import nn

from ...compat.patching import intercept_on
from ...guard.guard import Guard
from ..lightning.trainer import modules_of
from .checkpoints import load_entry, save_entry


def calling_trainer() -> Any:
    """The Trainer whose method is on the stack. Its Accelerator holds no reference to it."""
    cls = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    frame: FrameType | None = sys._getframe(1) if cls else None
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(trainer := frame.f_locals.get("self"), cls):  # type: ignore[arg-type]
            return trainer
        frame = frame.f_back
    return None


def follow_trainer(guard: Guard, trainer: Any) -> None:
    """It writes its checkpoints without `save_state`, and so without that method's hooks."""

    def save(proceed: Callable[..., Any], output_dir: str, *args: Any, **kwargs: Any) -> Any:
        save_entry(guard, output_dir)
        return proceed(output_dir, *args, **kwargs)

    def load(proceed: Callable[..., Any], checkpoint: str | None, *args: Any, **kwargs: Any) -> Any:
        if checkpoint is not None:
            load_entry(guard, checkpoint)
        return proceed(checkpoint, *args, **kwargs)

    if guard.is_checking:
        with guard.ledger.protect("resume-mismatch"):
            guard.undo.callback(intercept_on(trainer, "_save_optimizer_and_scheduler", save))
            guard.undo.callback(intercept_on(trainer, "_load_optimizer_and_scheduler", load))


def modules_of_callbacks(trainer: Any) -> dict[str, nn.Module]:
    return modules_of(trainer.callback_handler.callbacks) if trainer is not None else {}
