"""`precision-hooks compare`: a script's first training pass under the full float32 shadow."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..adapters import launched
from ..api.compare import Comparison
from ..compat.events import after_first_pass
from ..compat.patching import Lifetime
from ..errors import PrecisionValueError
from ..facts import Wording
from ..guard.console import say
from ..options import parse_options
from ..rules import RULES
from ..util.files import PAGE, REPORT
from ..util.names import coloured
from .output import write_file
from .ranks import LastMeeting

# The script's guards still apply the options that change the run, and tell what they find before the first step.
_FOR_GUARDS = {"compare": "off", "watch_steps": 0, "fail_on": "never"}
_WITH_FLAGS = Wording(has_flags=True)


def compare_script(
    run_script: Callable[[], None],
    layers: list[dict[str, Any]],
    html: Path | None,
    *,
    tolerance: float | None = None,
    gradient_tolerance: float | None = None,
) -> int:
    """Returns the exit status: 1 for what `Comparison.check` would raise for, and 2 for bad usage."""
    options, comparison = parse_options(*layers, rules=RULES), Comparison()
    rank = os.environ.get("RANK")  # unset if the script starts the ranks, which then do not run this command
    meeting, ended = LastMeeting(int(rank or 0)), False

    def finish() -> None:
        comparison.finish(options, _WITH_FLAGS)
        if rank:
            meeting.connect()

    def after_pass() -> None:
        """Again at every later pass, should the script catch it."""
        nonlocal ended
        if not ended:
            ended = True
            finish()
        launched.end_script()

    with Lifetime() as stack:
        announce_to_guards(layers, stack, compares=True)
        after_first_pass(stack, after_pass)
        comparison.start()
        stack.callback(comparison.cancel)
        try:
            run_script()
        except SystemExit as end:
            if not ended and end.code not in (None, 0):
                raise
        except PrecisionValueError as error:
            say(f"precision-hooks: error: {error}")
            return 2
        except Exception as error:
            comparison.explain(error, options, _WITH_FLAGS)
            raise
        if not ended:
            finish()
            say("precision_hooks: the script ran no backward pass, so the models' outputs stand for the loss")
    problems = comparison.problems(tolerance, gradient_tolerance)
    failure = "\n".join([*problems, *map(str, comparison.findings)])
    is_written = rank not in (None, "0") or _tell(comparison, problems, html, options.report_path)
    meeting.leave(failure)
    if not is_written:
        return 2
    return 1 if failure else 0


def _tell(comparison: Comparison, problems: list[str], html: Path | None, report_path: Path | None) -> bool:
    """False if a file could not be written."""
    print(coloured(str(comparison), sys.stdout), flush=True)
    for problem in problems:
        say(f"precision_hooks: failed: {problem}")
    wrote_page = write_file(html, comparison.to_html(), PAGE)
    report = json.dumps(comparison.report.to_dict(), indent=2) + "\n"
    return write_file(report_path, report, REPORT) and wrote_page


def announce_to_guards(layers: list[dict[str, Any]], during: Lifetime, *, compares: bool) -> None:
    def abandon() -> None:
        for handle in launched.handles:
            handle.abandon(run_died=False)

    layers = [{name: value for name, value in layer.items() if name != "report_path"} for layer in layers]
    launched.announce([*layers, _FOR_GUARDS], Path(os.devnull), compares=compares)
    during.callback(abandon)
