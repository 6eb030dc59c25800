"""A dispatch mode that shows each op to a listener, and changes no result."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..compat.dispatch import DispatchMode, op_name, redispatch

SUITS_COMPILE = torch.__version__ >= "2.13"  # on 2.9, a mode that comes and goes makes dynamo compile again


class Op(NamedTuple):
    """One call. `name` is ATen's; other libraries' ops keep their namespace."""

    name: str
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


class Tracer(DispatchMode):
    def __init__(self, listener: Callable[[Op], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._listener = listener

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = redispatch(func, args, kwargs := kwargs or {})
        if name := op_name(func):
            self._listener(Op(name, func, args, kwargs, result))
        return result
