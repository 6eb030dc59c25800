"""Inf and NaN in what evaluation returns. A pass leaves a flag, and nobody waits for it."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from ..compat.tensors import plain
from ..util.readback import Readback

_MOST_TENSORS = 3  # of one result: the loss and the logits come first


class OutputFlags:
    def __init__(self) -> None:
        self._flags: deque[tuple[Any, Readback]] = deque()

    def add(self, label: Any, tensors: list[torch.Tensor]) -> bool:
        """A mask's minus infinity passes. Returns whether there is anything to read."""
        largest = [(tensor.detach() if tensor.requires_grad else tensor).amax() for tensor in tensors]
        if not all(value.is_cpu and value.item() < math.inf for value in largest):
            self._flags.append((label, Readback(*largest)))
        return bool(self._flags)

    def first_bad(self, *, wait: bool) -> Any:
        """Its label, or None."""
        while self._flags and (values := self._flags[0][1].get(wait=wait)) is not None:
            label = self._flags.popleft()[0]
            if not all(value < math.inf for value in values):
                self._flags.clear()
                return label
        return None


def first_outputs(result: Any) -> list[torch.Tensor]:
    return list(islice(_floats(result, 3), _MOST_TENSORS))


def _floats(value: Any, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if value.is_floating_point() and value.itemsize > 1 and (dense := plain(value)) is not None:
            yield dense
    elif depth and isinstance(value, list | tuple | Mapping):
        for item in islice(value.values() if isinstance(value, Mapping) else value, 8):
            yield from _floats(item, depth - 1)
