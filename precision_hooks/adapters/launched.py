"""What `precision-hooks run` leaves for the guards of this process and of its children.

Lightning imports this module for every Trainer, so it imports nothing heavy.
"""

import atexit
import json
import multiprocessing
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ..compat.patching import PROCESS, Lifetime

if TYPE_CHECKING:
    from ..options import Options

_VARIABLE = "PRECISION_HOOKS_RUN"
_PAUSE = 0.5  # seconds: many time slices, even on a busy machine
handles: list[Any] = []  # for `run` to close when the script ends
until_claimed = Lifetime()  # what looks for a plain PyTorch loop


def announce(layers: list[dict[str, Any]], marker: Path, *, compares: bool = False) -> None:
    """`layers` are raw options, the strongest last. A guard that gets a model creates `marker`."""
    os.environ[_VARIABLE] = json.dumps({"layers": layers, "marker": str(marker), "comparer": compares and os.getpid()})


def is_launched() -> bool:
    return _VARIABLE in os.environ


def options_over(script: Mapping[str, object]) -> "Options":
    """The script's own options, under those of the config file and the flags."""
    from ..options import parse_options
    from ..rules import RULES

    return parse_options(script, *_announced().get("layers", ()), rules=RULES)


def claim() -> None:
    """The script has made a Trainer, a Fabric, an Accelerator or a guard of its own, so `run` leaves it to that."""
    until_claimed.close()


def note_guarded() -> None:
    with suppress(KeyError, OSError):  # on another node there is no such folder, and nobody to look
        Path(_announced()["marker"]).touch()
    if _announced().get("comparer") not in (None, False, os.getpid()):
        _follow_comparison()


def end_script() -> NoReturn:
    """Leave the script in the middle of a step, since the command has what it needs."""
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized():
        _let_collectives_end()
        atexit.unregister(_let_collectives_end)  # the script may catch this, and be ended again
        atexit.register(_let_collectives_end)
    raise SystemExit(0)


def _let_collectives_end() -> None:
    """After a collective, gloo's thread needs the GIL to free its tensors, so give it time.

    If the script frees its group and then its DDP model first, torch deadlocks. If Python exits first, it aborts. The
    thread cannot be joined: it outlives `destroy_process_group` for as long as a model holds the group.
    """
    time.sleep(_PAUSE)


def _follow_comparison() -> None:
    """This is a rank that the script has started under `precision-hooks compare`. It must end when rank 0 does."""
    from ..compat.events import after_first_pass
    from ..errors import PrecisionValueError

    if multiprocessing.parent_process():
        raise PrecisionValueError("`precision-hooks compare` cannot follow spawned processes; run it on one device")
    after_first_pass(PROCESS, end_script)


def _announced() -> dict[str, Any]:
    return json.loads(os.environ.get(_VARIABLE, "{}"))  # type: ignore[no-any-return]
