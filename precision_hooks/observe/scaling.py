"""Loss scaling, whoever does it: a `GradScaler` of any class, or DeepSpeed's engine."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ..compat.events import SCALING
from ..compat.patching import intercept_on
from ..compat.walk import derives_from


class LossScaling:
    def __init__(self, before_unscale: Callable[[Any], None], after_step: Callable[[Any], None]) -> None:
        """Each gets the optimizer. `after_step` comes also when the scaler has skipped the update."""
        self._before_unscale, self._after_step = before_unscale, after_step
        self._latest: tuple[Any, Any] = (None, None)
        self._hooks, self._engine_hooks = ExitStack(), ExitStack()

    def start(self) -> None:
        self._hooks.callback(SCALING.add(self._note))

    def stop(self) -> None:
        self._hooks.close()
        self._engine_hooks.close()
        self.take()

    def follow_scaler(self, scaler: Any) -> None:
        self._hooks.callback(intercept_on(scaler, "unscale_", self._unscale))
        self._hooks.callback(intercept_on(scaler, "step", self._step))

    def follow_engines(self, models: Iterable[nn.Module]) -> None:
        self._engine_hooks.close()
        for engine in (model for model in models if derives_from(type(model), "DeepSpeedEngine")):
            for method in {"backward", "scale"} & set(dir(type(engine))):
                self._engine_hooks.callback(intercept_on(engine, method, self._engine_scales))

    def take(self) -> tuple[Any, torch.Tensor | None]:
        """The scaler and the unscaled loss behind the backward pass that is about to start, if it has them."""
        (scaler, loss), self._latest = self._latest, (None, None)
        return scaler, loss if isinstance(loss, torch.Tensor) else None

    def _note(self, scaler: Any, loss: Any) -> None:
        self._latest = scaler, loss

    def _engine_scales(self, proceed: Callable[..., Any], loss: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._note(None, loss)
        return proceed(loss, *args, **kwargs)

    def _unscale(self, proceed: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._before_unscale(optimizer)
        return proceed(optimizer, *args, **kwargs)

    def _step(self, proceed: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = self._unscale(proceed, optimizer, *args, **kwargs)
        if not torch.compiler.is_compiling():
            self._after_step(optimizer)
        return result
