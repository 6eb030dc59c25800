"""The private side of a DeepSpeed engine."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from .patching import Lifetime
from .walk import derives_from

_GROUPS = ("bit16_groups", "bf16_groups", "fp16_groups")  # each kind of its optimizers has one of them


class EngineScaler:
    """Its loss scaler, read like a `GradScaler`. The scale lives on the host."""

    _scale = None

    def __init__(self, engine: Any) -> None:
        self._optimizer = weakref.ref(engine.optimizer)

    def get_scale(self) -> float:
        optimizer = self._optimizer()
        return float(getattr(getattr(optimizer, "loss_scale_config", optimizer), "cur_scale", 1))

    def get_backoff_factor(self) -> float:
        return 0.5


def is_deepspeed(model: nn.Module) -> bool:
    return derives_from(type(model), "DeepSpeedEngine")


def is_trained_by_engine(model: Any) -> bool:
    """DeepSpeed's optimizer holds flat masters, not the model's parameters."""
    return is_deepspeed(model) and model.basic_optimizer is not None


def around_steps(lifetime: Lifetime, engine: Any, around: Callable[..., Any]) -> None:
    """`around` is called once for each step that the engine counts, skipped or not, and in a pipeline too."""
    lifetime.intercept_on(engine, "_take_model_step", around)


def optimized_parameters(engine: Any) -> list[Any]:
    """Those that its optimizer was given. Its `param_groups` may hold flat masters instead."""
    groups = next(filter(None, (getattr(engine.optimizer, name, None) for name in _GROUPS)), None)
    return [p for group in groups or (each["params"] for each in engine.optimizer.param_groups) for p in group]
