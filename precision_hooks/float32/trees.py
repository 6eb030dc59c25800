"""The arguments and results of ops and torch functions, which nest only in lists, tuples and dicts."""

from collections.abc import Callable
from typing import Any

import torch

_CONTAINERS = (list, tuple, dict)
_SCALARS = frozenset({int, float, bool, type(None)})  # most of an op's arguments, and asking torch about each is slow


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_leaves(function, item) for item in value])
    if kind is dict:
        return {key: map_leaves(function, item) for key, item in value.items()}
    return function(value)


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    found: list[torch.Tensor] = []
    if isinstance(value, _CONTAINERS):
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) not in _SCALARS:
                found += tensors_in(item)
    return found
