"""The outermost calls of a model and of its parts, under names that are the same in every run."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import nn

from ...compat.patching import Lifetime
from ...compat.tensors import map_tensors
from ...compat.walk import places

CallKey = tuple[str, int]  # the module's name, and how often it has been called before


def watch_calls(
    model: nn.Module,
    during: Lifetime,
    on_result: Callable[[CallKey, nn.Module, Any], None],
    cast: Callable[[Any], Any] | None = None,
) -> None:
    """`cast` is applied to each value in those calls' arguments."""
    names = {id(place.module): place.prefix[:-1] for place in places(model)}
    counts: Counter[str] = Counter()
    is_inside = False

    def call(proceed: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_inside
        if is_inside or id(module) not in names:
            return proceed(module, *args, **kwargs)
        if cast:
            args, kwargs = map_tensors(cast, (args, kwargs))
        try:
            is_inside = True
            result = proceed(module, *args, **kwargs)
        finally:
            is_inside = False
        name = names[id(module)]
        on_result((name, counts[name]), module, result)
        counts[name] += 1
        return result

    during.intercept(nn.Module, "__call__", call)
