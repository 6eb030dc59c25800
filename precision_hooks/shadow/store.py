"""The shadows. They are kept by storage and read with a tensor's own strides, so views need no code."""

import weakref
from dataclasses import dataclass

import torch

from ..compat.tensors import storage_id
from ..policy.precision import HALF

_MARKS = 61
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF else dtype


def can_shadow(tensor: torch.Tensor) -> bool:
    if tensor.dtype.is_floating_point:
        return tensor.dtype.itemsize > 1 and not tensor.is_neg()
    return tensor.dtype == torch.complex64 and not tensor.is_conj()


@dataclass(slots=True)
class _Shadow:
    """Of a stretch of one storage. `marks` are a few of the real values, which show a write that no op made."""

    values: torch.Tensor
    start: int
    dtype: torch.dtype
    marks: torch.Tensor
    storage_bytes: int


class Store:
    """It keeps no real tensor alive. Beyond `budget` bytes, the shadows that were used longest ago go."""

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self.bytes = 0
        self._shadows: dict[int, _Shadow] = {}
        self._writers: dict[int, int] = {}
        self._watched: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._dead: list[int] = []

    def writer(self, tensor: torch.Tensor) -> int | None:
        """The number of the op that last wrote to this tensor's storage."""
        self._sweep()
        return self._writers.get(storage_id(tensor))

    def note_writer(self, tensor: torch.Tensor, number: int) -> None:
        self._writers[self._watch(tensor)] = number

    def has(self, tensor: torch.Tensor) -> bool:
        self._sweep()
        return storage_id(tensor) in self._shadows

    def read(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """A view of the shadow, if there is one that covers the tensor. Do not write to it."""
        if tensor.is_complex():
            parts = self.read(torch.view_as_real(tensor))
            return None if parts is None else torch.view_as_complex(parts)
        if (shadow := self._covering(tensor)) is None:
            return None
        marks = _marks(tensor, shadow.start, shadow.values.numel())
        if not tensor.is_cpu or not torch.equal(marks, shadow.marks):
            real = tensor.as_strided(shadow.values.shape, (1,), shadow.start)
            shadow.values = torch.where((marks == shadow.marks).all(), shadow.values, real)
            shadow.marks = marks.clone()
        return _like(tensor, shadow)

    def write(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """The real tensor has just been written, and these are its float32 values. They become the store's own."""
        if tensor.is_complex():
            return self.write(torch.view_as_real(tensor), torch.view_as_real(values))
        start, length = _span(tensor)
        if length == tensor.numel() and values.stride() == tensor.stride() and _fills_storage(values):
            shadow = self._covering(tensor)
            if shadow is None or shadow.values.numel() == length:
                return self._keep(tensor, start, values.as_strided((length,), (1,)))
        if (shadow := self._covering(tensor)) is None:
            if (whole := tensor.untyped_storage().nbytes() // tensor.element_size()) * 32 <= self.budget:
                start, length = 0, whole  # other parts of it may be written next
            elif length * 8 > self.budget:
                return self.forget(tensor)
            self._keep(tensor, start, tensor.as_strided((length,), (1,), start).to(values.dtype, copy=True))
            shadow = self._shadows[storage_id(tensor)]
        _like(tensor, shadow).copy_(values)
        shadow.marks = _marks(tensor, shadow.start, shadow.values.numel()).clone()

    def forget(self, tensor: torch.Tensor) -> None:
        self._drop(storage_id(tensor))

    def shrink(self, budget: float) -> None:
        self.budget = budget
        while self.bytes > budget:
            self._drop(next(iter(self._shadows)))

    def clear(self) -> None:
        self._watched, self._writers, self._shadows, self.bytes = {}, {}, {}, 0

    def _covering(self, tensor: torch.Tensor) -> _Shadow | None:
        self._sweep()
        if (shadow := self._shadows.get(key := storage_id(tensor))) is None or shadow.dtype != tensor.dtype:
            return None
        start, length = _span(tensor)
        is_inside = shadow.start <= start and start + length <= shadow.start + shadow.values.numel()
        if not is_inside or tensor.untyped_storage().nbytes() != shadow.storage_bytes:  # FSDP resizes storages
            return None
        self._shadows[key] = self._shadows.pop(key)
        return shadow

    def _keep(self, tensor: torch.Tensor, start: int, values: torch.Tensor) -> None:
        self._drop(key := self._watch(tensor))
        self.bytes += values.nbytes
        while self.bytes > self.budget and self._shadows:
            self._drop(next(iter(self._shadows)))
        marks = _marks(tensor, start, values.numel()).clone()
        self._shadows[key] = _Shadow(values, start, tensor.dtype, marks, tensor.untyped_storage().nbytes())

    def _drop(self, key: int) -> None:
        if (shadow := self._shadows.pop(key, None)) is not None:
            self.bytes -= shadow.values.nbytes

    def _watch(self, tensor: torch.Tensor) -> int:
        self._sweep()
        if (key := storage_id(tensor)) not in self._watched:
            dead = self._dead
            self._watched[key] = weakref.ref(tensor.untyped_storage(), lambda _: dead.append(key))
        return key

    def _sweep(self) -> None:
        """A storage may die at any moment and on any thread, so its callback only leaves a note."""
        while self._dead:
            self._drop(key := self._dead.pop())
            self._watched.pop(key, None)
            self._writers.pop(key, None)


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The first place in its storage that the tensor uses, and how far it reaches from there."""
    start = int(tensor.storage_offset())
    if tensor.is_contiguous():
        return start, tensor.numel()
    return start, 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _fills_storage(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == tensor.nbytes


def _like(tensor: torch.Tensor, shadow: _Shadow) -> torch.Tensor:
    return shadow.values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset() - shadow.start)


def _marks(tensor: torch.Tensor, start: int, length: int) -> torch.Tensor:
    """As bits, so that a NaN equals itself."""
    step = max(1, length // _MARKS) | 1
    return tensor.as_strided(((length - 1) // step + 1,), (step,), start).view(_BITS[tensor.element_size()])
