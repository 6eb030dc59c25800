"""Whether a batch is so much longer than the watched ones that it could show a fault which they could not."""

from collections import UserDict
from collections.abc import Iterable
from typing import Any

import torch

_EXACT_UP_TO = (256, 2048)  # whole numbers in bfloat16 and in float16
_MOST_SHAPES = 4096


class Lengths:
    def __init__(self) -> None:
        self._known: set[tuple[torch.Size, ...]] = set()
        self._watched: dict[tuple[int, int], int] = {}  # the longest, by the tensor's number of dimensions and the dim

    def is_known(self, inputs: Any) -> bool:
        try:
            return tuple(_shapes(inputs, 2)) in self._known
        except TypeError:  # symbolic sizes, as under a tool that records a graph, cannot be hashed
            return False

    def is_longer(self, inputs: Any, *, is_watched: bool) -> bool:
        """If it is, it counts as watched from now on. This runs at every call of the model."""
        if (shapes := tuple(_shapes(inputs, 2))) in self._known:
            return False
        if len(self._known) < _MOST_SHAPES:
            self._known.add(shapes)
        sizes = [((len(shape), dim), size) for shape in shapes for dim, size in enumerate(shape)]
        is_longer = not is_watched and any(_is_far_beyond(size, self._watched.get(key, size)) for key, size in sizes)
        for key, size in sizes:
            if is_watched or is_longer or key not in self._watched:
                self._watched[key] = max(size, self._watched.get(key, 0))
        return is_longer


def _is_far_beyond(size: int, watched: int) -> bool:
    """The first position that merges with another is the one after the limit."""
    return size >= 2 * max(watched, 1) or any(watched <= limit + 1 < size for limit in _EXACT_UP_TO)


def _shapes(values: Iterable[Any], depth: int) -> list[torch.Size]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            if not value.is_nested:
                found.append(value.shape)
        elif depth and isinstance(value, list | tuple):
            found += _shapes(value[:16], depth - 1)
        elif depth and isinstance(value, dict | UserDict):
            found += _shapes(value.values(), depth - 1)
    return found
