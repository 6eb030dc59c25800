"""The shadows. They are kept by storage and read with a tensor's own strides, so views need no code."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..compat.compiler import never_compile
from ..policy.precision import HALF

_MARKS = 61
_SMALL = 1024  # values. These go last: a rollout's log-probabilities must outlast the training pass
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
    freed: list[int]
    is_borrowed: bool = False
    shape: tuple[int, ...] = (-1,)

    def __del__(self) -> None:
        """A storage may die at any moment and on any thread, so this only leaves a note."""
        self.freed.append(self.values.nbytes * (not self.is_borrowed))


class Store:
    """It keeps no real tensor alive. Beyond `budget` bytes, the shadows that were used longest ago go."""

    def __init__(
        self, budget: float, on_overwritten: Callable[[torch.Tensor, torch.Tensor], object] | None = None
    ) -> None:
        """`on_overwritten` gets a tensor that no op may have changed, and whether something has."""
        never_compile(_Shadow.__del__)
        self.budget, self._on_overwritten = budget, on_overwritten
        self._deferred: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = weakref.WeakKeyDictionary()
        self._shadows: weakref.WeakKeyDictionary[torch.UntypedStorage, _Shadow] = weakref.WeakKeyDictionary()
        self._bytes = 0
        self._freed: list[int] = []

    @property
    def bytes(self) -> int:
        while self._freed:
            self._bytes -= self._freed.pop()
        return self._bytes

    def has(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._shadows or tensor.untyped_storage() in self._deferred

    def defer(self, tensor: torch.Tensor, error: torch.Tensor) -> None:
        """When the tensor is first read, its shadow is its values less this error."""
        if tensor.is_contiguous() and _fills_storage(tensor):
            self._deferred[tensor.untyped_storage()] = error.flatten()

    def read(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """A view of the shadow, if there is one that covers the tensor. Do not write to it."""
        if tensor.is_complex():
            parts = self.read(torch.view_as_real(tensor))
            return None if parts is None else torch.view_as_complex(parts)
        if self._deferred and (error := self._deferred.pop(tensor.untyped_storage(), None)) is not None:
            self._keep(tensor, 0, tensor.detach().as_strided(error.shape, (1,), 0) - error)
        if (shadow := self._covering(tensor)) is None:
            return None
        if shadow.is_borrowed:
            return _like(tensor, shadow)
        marks = _marks(tensor, shadow.start, shadow.values.numel())
        if not tensor.is_cpu or not torch.equal(marks, shadow.marks):
            real, differs = (
                tensor.detach().as_strided(shadow.values.shape, (1,), shadow.start),
                (marks != shadow.marks).any(),
            )
            shadow.values, shadow.marks = torch.where(differs, real, shadow.values), marks.clone()
            if self._on_overwritten:
                self._on_overwritten(tensor, differs)
        return _like(tensor, shadow)

    def write(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """The real tensor has just been written, and these are its float32 values. They become the store's own."""
        if tensor.is_complex():
            return self.write(torch.view_as_real(tensor), torch.view_as_real(values))
        (start, length), shadow = _span(tensor), self._covering(tensor)
        if shadow is None and (whole := tensor.untyped_storage().nbytes() // tensor.element_size()) * 32 <= self.budget:
            start, length = 0, whole  # other parts of it may be read or written next
        is_whole = length == tensor.numel() and (shadow is None or shadow.values.numel() == length)
        if is_whole and values.stride() == tensor.stride() and _fills_storage(values):
            return self._keep(tensor, start, values.as_strided((length,), (1,)))
        if shadow is None:
            if length * 8 > self.budget:
                return self.forget(tensor)
            self._keep(tensor, start, tensor.detach().as_strided((length,), (1,), start).to(values.dtype, copy=True))
            shadow = self._shadows[tensor.untyped_storage()]
        if shadow.is_borrowed:
            self._keep(tensor, shadow.start, shadow.values.clone())
            shadow = self._shadows[tensor.untyped_storage()]
        _like(tensor, shadow).copy_(values)
        shadow.marks = _marks(tensor, shadow.start, shadow.values.numel()).clone()

    def borrow(self, tensor: torch.Tensor, values: torch.Tensor) -> None:
        """A weight stands for its cast. It is not the store's own, so it is copied before any write."""
        self._keep(tensor, 0, values.detach().view(-1), is_borrowed=True)

    def latest(self, most: int) -> list[torch.Tensor]:
        """The real values of the last tensors that have a shadow."""
        found = []
        for storage, shadow in list(self._shadows.items())[-most:]:
            if storage.nbytes() == shadow.storage_bytes:
                blank = shadow.values.new_empty(0, dtype=shadow.dtype)
                found.append(blank.set_(storage, shadow.start, shadow.values.shape, (1,)).view(shadow.shape))
        return found

    def forget(self, tensor: torch.Tensor) -> None:
        for table in (self._shadows, self._deferred):
            table.pop(tensor.untyped_storage(), None)

    def clear(self) -> None:
        self._shadows.clear()
        self._deferred.clear()

    def _covering(self, tensor: torch.Tensor) -> _Shadow | None:
        if (shadow := self._shadows.get(storage := tensor.untyped_storage())) is None or shadow.dtype != tensor.dtype:
            return None
        start, length = _span(tensor)
        is_inside = shadow.start <= start and start + length <= shadow.start + shadow.values.numel()
        if not is_inside or storage.nbytes() != shadow.storage_bytes:  # FSDP resizes storages
            return None
        self._shadows[storage] = self._shadows.pop(storage)
        return shadow

    def _keep(self, tensor: torch.Tensor, start: int, values: torch.Tensor, *, is_borrowed: bool = False) -> None:
        self._shadows.pop(storage := tensor.untyped_storage(), None)
        self._bytes += values.nbytes * (not is_borrowed)
        while self.bytes > self.budget and self._shadows:
            large = (key for key, shadow in self._shadows.items() if shadow.values.numel() > _SMALL)
            del self._shadows[next(large, next(iter(self._shadows)))]
        marks = _marks(tensor, start, values.numel()).clone()
        shape = tensor.shape if tensor.numel() == values.numel() and tensor.is_contiguous() else (-1,)
        self._shadows[storage] = _Shadow(
            values, start, tensor.dtype, marks, storage.nbytes(), self._freed, is_borrowed, shape
        )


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
    return tensor.detach().as_strided(((length - 1) // step + 1,), (step,), start).view(_BITS[tensor.element_size()])
