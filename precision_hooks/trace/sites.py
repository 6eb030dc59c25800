"""Which module, and which line of the user's, is running now."""

from collections.abc import Mapping
from types import CodeType

from ..compat.frames import MODULE_CALL, frames
from ..facts import Named, Site

_NOT_THE_USERS = frozenset(
    {"torch", "accelerate", "lightning", "pytorch_lightning", "lightning_fabric", "deepspeed", "precision_hooks"}
    | {"contextlib", "functools", "lightning_utilities"}
)
_is_users: dict[CodeType, bool] = {}


def here(modules: Mapping[int, Named]) -> Site:
    module, line = None, ""
    for frame in frames():
        if (code := frame.f_code).co_name == MODULE_CALL:
            module = module or modules.get(id(frame.f_locals.get("self")))
        elif not line:
            if (users := _is_users.get(code)) is None:
                users = _is_users[code] = str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_USERS
            if users:
                line = f"{code.co_filename}:{frame.f_lineno}"
        if line and (module or not modules):
            break
    return Site(module, line)
