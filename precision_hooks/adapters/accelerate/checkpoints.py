"""Our entry in the checkpoint folders of Accelerate and `transformers.Trainer`."""

import functools
import json
import weakref
from pathlib import Path
from typing import Any

from ...facts import Resumed
from ...guard.guard import CHECKPOINT_KEY, Guard
from ...util.files import write_whole

_guards: "weakref.WeakValueDictionary[int, Guard]" = weakref.WeakValueDictionary()


def save_entry(guard: Guard, folder: str) -> None:
    with guard.protect(Resumed):
        if entry := guard.checkpoint_entry():
            write_whole(Path(folder, f"{CHECKPOINT_KEY}.json"), json.dumps(entry))


def load_entry(guard: Guard, folder: str) -> None:
    try:
        entry = json.loads(Path(folder, f"{CHECKPOINT_KEY}.json").read_bytes())
    except (OSError, ValueError):
        entry = None
    guard.on_resume(entry)


def follow_accelerator(guard: Guard, accelerator: Any) -> None:
    """The hooks hold a number, not the guard, so that the accelerator still pickles."""
    _guards[id(guard)] = guard
    save, load = (functools.partial(_hook, id(guard), action) for action in (save_entry, load_entry))
    guard.lifetime.on_close(accelerator.register_load_state_pre_hook(load).remove)
    if accelerator.is_main_process:
        guard.lifetime.on_close(accelerator.register_save_state_pre_hook(save).remove)


def _hook(number: int, action: Any, *args: Any) -> None:
    if (guard := _guards.get(number)) is not None:
        action(guard, args[-1])
