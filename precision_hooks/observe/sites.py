"""Which module, and which line of the user's, is running now. Read from Python's stack."""

import sys
from collections.abc import Mapping
from types import CodeType, FrameType

from torch import nn

from ..facts import Named, Site

_NOT_THE_USERS = frozenset(
    {"torch", "accelerate", "lightning", "pytorch_lightning", "lightning_fabric", "deepspeed", "precision_hooks"}
    | {"contextlib", "functools", "lightning_utilities"}
)
_MODULE_CALL = nn.Module._call_impl.__code__
_is_users: dict[CodeType, bool] = {}


def here(modules: Mapping[int, Named]) -> Site:
    module, line = None, ""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not (line and (module or not modules)):
        code = frame.f_code
        if code is _MODULE_CALL:
            module = module or modules.get(id(frame.f_locals["self"]))
        elif not line:
            if (users := _is_users.get(code)) is None:
                users = _is_users[code] = str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS
            if users:
                line = f"{code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return Site(module, line)


def compiled_calls() -> int:
    """How many calls of compiled functions are under way."""
    calls = 0
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        calls += frame.f_code.co_name == "compile_wrapper"
        frame = frame.f_back
    return calls
