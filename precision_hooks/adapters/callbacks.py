"""What the callbacks of any framework hold."""

from typing import Any

from torch import nn


def modules_of(callbacks: list[Any]) -> dict[str, nn.Module]:
    """The modules that callbacks hold, directly or in a helper object."""
    found: dict[str, nn.Module] = {}
    for callback in callbacks:
        for key, value in getattr(callback, "__dict__", {}).items():
            is_helper = not isinstance(value, nn.Module | type) and not hasattr(value, "strategy")
            inner = {f"{key}.{k}": v for k, v in getattr(value, "__dict__", {}).items()} if is_helper else {key: value}
            found |= {f"{type(callback).__name__}.{k}": v for k, v in inner.items() if isinstance(v, nn.Module)}
    return found
