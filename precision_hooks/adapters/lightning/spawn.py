"""Bring the report back from the ranks that Lightning spawns or forks. They work on copies of the guard."""

import json
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...compat.patching import Lifetime, Shared
from ...errors import PrecisionError, PrecisionRuntimeError, PrecisionValueError
from ...guard.console import in_colour
from ...report import Report
from ...util.files import write_whole
from ..callbacks import leader_of, share_report
from .callback import LightningCallback
from .plugins import PACKAGES


@dataclass
class _Relay:
    """What each rank runs. It is pickled with the Trainer, so it holds the rank's own copies."""

    function: Callable[..., Any]
    guard: LightningCallback
    owner: Any
    goes_on: bool
    folder: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.goes_on:
            self.guard.take_report(self.guard.report, self.owner)
        ending: BaseException | None = None
        try:
            result = self.function(*args, **kwargs)
            self.guard.close()
            return result
        except BaseException as error:  # Lightning calls `on_exception` in the parent only
            self.guard.abandon(run_died=True)
            ending = error
            raise
        finally:
            self._write_rank_result(ending)

    def _write_rank_result(self, ending: BaseException | None) -> None:
        error = [isinstance(ending, ValueError), str(ending)] if isinstance(ending, PrecisionError) else None
        result = json.dumps({"report": self.guard.report.to_dict(), "error": error})
        with suppress(OSError):  # the parent then says that no report came
            write_whole(Path(self.folder, f"{os.environ.get('LOCAL_RANK', '0'):0>6}.json"), result)


def _launch(proceed: Callable[..., Any], launcher: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    owner = kwargs.get("trainer") or next(iter(args), None)  # a Fabric is its function's first argument
    callbacks = getattr(owner, "callbacks", None) or getattr(owner, "_callbacks", [])
    if (guard := leader_of(callbacks, LightningCallback)) is None:
        return proceed(launcher, function, *args, **kwargs)
    with tempfile.TemporaryDirectory(prefix="precision_hooks-") as folder:
        try:
            return proceed(launcher, _Relay(function, guard, owner, guard.reports_on(owner), folder), *args, **kwargs)
        finally:
            _collect(Path(folder), callbacks, owner)


def _collect(folder: Path, callbacks: list[Any], owner: Any) -> None:
    """Rank 0's report. When a rank fails the others are killed, so then it is that of the lowest which could speak."""
    results = [json.loads(path.read_bytes()) for path in sorted(folder.glob("*.json"))]
    result = next((result for result in results if result["error"]), next(iter(results), None))
    report = Report.from_dict(result["report"]) if result else Report(not_checked=["every rule: no rank sent a report"])
    share_report(callbacks, report, owner)
    if result and result["error"]:
        is_bad_input, message = result["error"]
        error = PrecisionValueError(message) if is_bad_input else PrecisionRuntimeError(message, report)
        raise in_colour(error) from None


def _patch(lifetime: Lifetime) -> None:
    def patch(module: Any) -> None:
        lifetime.intercept(module._MultiProcessingLauncher, "launch", _launch)

    for package in PACKAGES:
        lifetime.when_imported(f"{package}.strategies.launchers.multiprocessing", patch)


LAUNCHES: Shared[object] = Shared(_patch)
