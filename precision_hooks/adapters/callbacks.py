"""What callbacks have in common, in any framework."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import nn

from ..errors import CannotCheck
from ..options import Options
from ..report import Report
from . import launched

_Kind = TypeVar("_Kind", bound="GuardCallback")


class GuardCallback:
    """The part of `PrecisionGuard` that knows no framework."""

    yields = False  # to the script's own guard

    def __init__(self, **options: Any) -> None:
        # They are parsed again for each run, so a generator would be empty by then.
        self._options = {name: list(v) if hasattr(v, "__next__") else v for name, v in options.items()}
        self.parsed_options()
        self.report = Report()
        self._owner: weakref.ref[Any] | None = None

    def parsed_options(self) -> Options:
        return launched.options_over(self._options)

    def reports_on(self, trainer: object) -> bool:
        """Then an evaluation goes on with the report of the training before it."""
        return self._owner is not None and self._owner() is trainer

    def take_report(self, report: Report, trainer: object) -> None:
        self.report, self._owner = report, weakref.ref(trainer)


def leader_of(callbacks: Iterable[Any], kind: type[_Kind]) -> _Kind | None:
    """One guard runs per Trainer or Fabric."""
    return min((c for c in callbacks if isinstance(c, kind)), key=lambda guard: guard.yields, default=None)


def share_report(callbacks: Iterable[Any], report: Report, trainer: object) -> None:
    for callback in callbacks:
        if isinstance(callback, GuardCallback):
            callback.take_report(report, trainer)


def for_each_logger(loggers: Iterable[Any], log: Callable[[Any], object]) -> None:
    """One that raises does not keep the others from hearing. Its error comes afterwards."""
    errors = []
    for logger in loggers:
        try:
            log(logger)
        except Exception as error:
            errors.append(f"{type(logger).__name__} raised {type(error).__name__}: {error}"[:300])
    if errors:
        raise CannotCheck(errors[0])


def modules_of(callbacks: list[Any]) -> dict[str, nn.Module]:
    """The modules that callbacks hold, directly or in a helper object."""
    found: dict[str, nn.Module] = {}
    for callback in callbacks:
        for key, value in getattr(callback, "__dict__", {}).items():
            is_helper = not isinstance(value, nn.Module | type) and not hasattr(value, "strategy")
            inner = {f"{key}.{k}": v for k, v in getattr(value, "__dict__", {}).items()} if is_helper else {key: value}
            found |= {f"{type(callback).__name__}.{k}": v for k, v in inner.items() if isinstance(v, nn.Module)}
    return found
