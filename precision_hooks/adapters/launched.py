"""What `precision-hooks run` leaves for the guards of this process and of its children.

Lightning imports this module for every Trainer, so it imports nothing heavy.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..options import Options

_VARIABLE = "PRECISION_HOOKS_RUN"
handles: list[Any] = []  # for `run` to close when the script ends


def announce(layers: list[dict[str, Any]], marker: Path) -> None:
    """`layers` are raw options, the strongest last. A guard that gets a model creates `marker`."""
    os.environ[_VARIABLE] = json.dumps({"layers": layers, "marker": str(marker)})


def is_launched() -> bool:
    return _VARIABLE in os.environ


def options_over(script: Mapping[str, object]) -> "Options":
    """The script's own options, under those of the config file and the flags."""
    from ..options import parse_options
    from ..rules import RULES

    return parse_options(script, *_announced().get("layers", ()), rules=RULES)


def note_guarded() -> None:
    with suppress(KeyError, OSError):  # on another node there is no such folder, and nobody to look
        Path(_announced()["marker"]).touch()


def _announced() -> dict[str, Any]:
    return json.loads(os.environ.get(_VARIABLE, "{}"))  # type: ignore[no-any-return]
