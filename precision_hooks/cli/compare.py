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
from ..util.files import write_whole
from ..util.names import coloured

# The script's guards still apply the options that change the run, and tell what they find before the first step.
_FOR_GUARDS = {"compare": "off", "watch_steps": 0, "fail_on": "never"}


def compare_script(run_script: Callable[[], None], layers: list[dict[str, Any]], html: Path | None) -> int:
    options, comparison = parse_options(*layers, rules=RULES), Comparison()
    ended = False

    def end_script() -> None:
        """Again at every later pass, should the script catch it."""
        nonlocal ended
        if not ended:
            ended = True
            comparison.finish(options, Wording(has_flags=True))
        raise SystemExit(0)

    with Lifetime() as stack:
        announce_to_guards(layers, stack, compares=True)
        after_first_pass(stack, end_script)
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
        if not ended:
            comparison.finish(options, Wording(has_flags=True))
            say("precision_hooks: the script ran no backward pass, so the models' outputs stand for the loss")
    if os.environ.get("RANK", "0") == "0":
        print(coloured(str(comparison), sys.stdout), flush=True)
        write_file(html, comparison.to_html())
        write_file(options.report_path, json.dumps(comparison.report.to_dict(), indent=2) + "\n")
    return int(bool(comparison.findings))


def announce_to_guards(layers: list[dict[str, Any]], during: Lifetime, *, compares: bool) -> None:
    def abandon() -> None:
        for handle in launched.handles:
            handle.abandon(run_died=False)

    layers = [{name: value for name, value in layer.items() if name != "report_path"} for layer in layers]
    launched.announce([*layers, _FOR_GUARDS], Path(os.devnull), compares=compares)
    during.callback(abandon)


def write_file(path: Path | None, text: str) -> bool:
    try:
        if path is not None:
            write_whole(path, text)
            say(f"precision_hooks: wrote {path}")
    except OSError as error:
        say(f"precision_hooks: cannot write {path}: {error.strerror}")
        return False
    return True
