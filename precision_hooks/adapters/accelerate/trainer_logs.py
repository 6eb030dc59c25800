"""A `transformers.Trainer` logs only every `logging_steps`, and only numbers. Ours wait here until it does."""

import copy
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from ...guard.guard import Guard
from ..callbacks import for_each_logger

_MOST_WAITING = 1000  # points of the curves


class TrainerLogs:
    def __init__(self) -> None:
        self.counts: dict[str, float] = {}  # of findings
        self.points: deque[tuple[int, Mapping[str, float]]] = deque(maxlen=_MOST_WAITING)

    def on_log(self, guard: Guard, handler: Any, proceed: Callable[..., Any], *event: Any, **kwargs: Any) -> Any:
        """Around the callback handler's `on_log`.

        Loggers such as TensorBoard get each point at its own step. Other callbacks might print or count an extra
        event, so without a logger the latest values join the Trainer's own.
        """
        args, state, control, logs = event
        loggers = [each for each in handler.callbacks if _is_logger(each)]
        ours, self.counts = self.counts, {}
        while self.points:
            step, values = self.points.popleft()
            if step == state.global_step or not loggers:
                ours |= values
                continue
            earlier = copy.copy(state)
            earlier.global_step = step
            with guard.protect("loggers"):
                _log_to(loggers, args, earlier, copy.copy(control), logs=dict(values), model=handler.model)
        return proceed(args, state, control, logs | ours if ours else logs, **kwargs)


def _is_logger(callback: object) -> bool:
    return any(cls.__module__.startswith("transformers.integrations") for cls in type(callback).__mro__)


def _log_to(loggers: list[Any], *event: Any, **details: Any) -> None:
    for_each_logger(loggers, lambda logger: logger.on_log(*event, **details))
