"""Our entry in the checkpoint folders of Accelerate and `transformers.Trainer`."""

import functools
import json
import weakref
from pathlib import Path
from typing import Any

from ...guard.guard import Guard
from ...guard.startup import CHECKPOINT_KEY
from ...util.files import write_whole

_guards: "weakref.WeakValueDictionary[int, Guard]" = weakref.WeakValueDictionary()


def save_entry(guard: Guard, folder: str) -> None:
    if guard.run.settings.rank == 0 and guard.inventory.labels:
        with guard.ledger.protect("resume-mismatch"):
            write_whole(Path(folder, f"{CHECKPOINT_KEY}.json"), json.dumps(guard.inspection.checkpoint_entry()))


def load_entry(guard: Guard, folder: str) -> None:
    try:
        entry = json.loads(Path(folder, f"{CHECKPOINT_KEY}.json").read_text())
    except (OSError, ValueError):
        entry = None
    guard.resumed_from(entry)


def follow_accelerator(guard: Guard, accelerator: Any) -> None:
    """The hooks hold a number, not the guard, so that the accelerator still pickles."""
    _guards[id(guard)] = guard
    guard.undo.callback(
        accelerator.register_save_state_pre_hook(functools.partial(_hook, id(guard), save_entry)).remove
    )
    guard.undo.callback(
        accelerator.register_load_state_pre_hook(functools.partial(_hook, id(guard), load_entry)).remove
    )


def _hook(number: int, action: Any, *args: Any) -> None:
    if (guard := _guards.get(number)) is not None:
        action(guard, args[-1])
