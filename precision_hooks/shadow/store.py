"""The shadows. They are kept by storage and read with a tensor's own strides, so no view needs code of its own."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..compat.compiler import never_compile
from ..policy.formats import format_of, is_8_bit, is_low_precision
from .picks import Picks, everything, shape_of, take
from .views import Layout, translate

_FINGERPRINT = 61  # about this many real values tell whether a kernel that shows no op has written to a storage
_SMALL = 1024  # values. These go last: a rollout's log-probabilities must outlast the training pass
_WHOLE_SHARE = 1 / 32  # of the budget: the most that is spent on a whole storage when only a part of it is written
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a shadow."""
    return torch.float32 if is_low_precision(dtype) else dtype


def can_shadow(tensor: torch.Tensor) -> bool:
    if format_of(tensor.dtype) is not None:
        return not tensor.is_neg()
    return tensor.dtype == torch.complex64 and not tensor.is_conj()


class Sample(NamedTuple):
    """Some places of a tensor, or all, with its real values there and their shadow."""

    picks: Picks
    real: torch.Tensor
    exact: torch.Tensor


@dataclass(slots=True)
class _Entry:
    """What is known of one storage. `freed` hears of its bytes when it goes."""

    values: torch.Tensor
    dtype: torch.dtype
    storage_bytes: int
    layout: Layout  # of the tensor that was written
    freed: list[int]
    picks: Picks | None = None  # of that tensor. Without them, `values` and `real` mirror the whole storage
    real: torch.Tensor | None = None  # a copy
    fingerprint: torch.Tensor | None = None

    @property
    def bytes(self) -> int:
        return self.values.nbytes + (0 if self.real is None else self.real.nbytes)

    def __del__(self) -> None:
        """A storage may die at any moment and on any thread, so this only leaves a note."""
        self.freed.append(self.bytes)


class _Loan(NamedTuple):
    """A weight that stands for its cast."""

    storage: "weakref.ref[torch.UntypedStorage]"
    storage_bytes: int
    offset: int
    dtype: torch.dtype  # of the cast


class Store:
    """Holds the shadows, and keeps no real tensor alive. Past `budget` bytes, those that were used longest ago go.

    `on_overwritten` gets a tensor that no op may have changed, and a flag for whether something has. With `keeps_real`,
    the real values are copied too, so that `latest` can show them after their memory may have gone.
    """

    def __init__(
        self,
        budget: float,
        on_overwritten: Callable[[torch.Tensor, torch.Tensor], object] | None = None,
        *,
        keeps_real: bool = False,
    ) -> None:
        never_compile(_Entry.__del__)
        self.budget, self._on_overwritten, self._keeps_real = budget, on_overwritten, keeps_real
        self._entries: weakref.WeakKeyDictionary[torch.UntypedStorage, _Entry] = weakref.WeakKeyDictionary()
        self._loans: weakref.WeakKeyDictionary[torch.UntypedStorage, _Loan] = weakref.WeakKeyDictionary()
        self._lenders: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._deferred: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = weakref.WeakKeyDictionary()
        self.dropped: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # for lack of room
        self._bytes = 0
        self._freed: list[int] = []

    @property
    def bytes(self) -> int:
        while self._freed:
            self._bytes -= self._freed.pop()
        return self._bytes

    def has(self, tensor: torch.Tensor) -> bool:
        """Whether any of its storage has a shadow."""
        storage = tensor.untyped_storage()
        return storage in self._entries or storage in self._loans or storage in self._deferred

    def has_only_sample(self, tensor: torch.Tensor) -> bool:
        entry = self._entries.get(tensor.untyped_storage())
        return entry is not None and entry.picks is not None

    def read(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """A view of the shadow, if all of the tensor has one. Do not write to it."""
        if tensor.is_complex():
            parts = self.read(torch.view_as_real(tensor))
            return None if parts is None else torch.view_as_complex(parts)
        entry = self._entry_of(tensor)
        if entry is None:
            return self._lent_to(tensor)
        if entry.picks is None:
            self._check_whole(entry, tensor)
            is_same = entry.values.shape == tensor.shape and entry.values.stride() == tensor.stride()
            return entry.values if is_same and _fills_storage(tensor) else _like(tensor, entry.values)
        sample = self._sample_in(entry, entry.picks, tensor)
        return sample.exact if sample is not None and sample.exact.shape == tensor.shape else None

    def sample(self, tensor: torch.Tensor) -> Sample | None:
        """As much of the tensor as has a shadow. Do not write to it."""
        if tensor.is_complex():
            parts = self.sample(torch.view_as_real(tensor))
            if parts is None or len(parts.picks[-1]) < 2:
                return None
            real, exact = (torch.view_as_complex(each.contiguous()) for each in parts[1:])
            return Sample(parts.picks[:-1], real, exact)
        entry = self._entry_of(tensor)
        if entry is not None and entry.picks is not None:
            return self._sample_in(entry, entry.picks, tensor)
        shadow = self.read(tensor)
        return None if shadow is None else Sample(everything(tensor.shape), tensor.detach(), shadow)

    def write(self, tensor: torch.Tensor, values: torch.Tensor, picks: Picks | None = None) -> None:
        """The real tensor has just been written, and these are its float32 values. They become the store's own."""
        if tensor.is_complex():
            parts = None if picks is None else (*picks, range(2))
            return self.write(torch.view_as_real(tensor), torch.view_as_real(values), parts)
        if picks is not None and values.shape != tensor.shape:
            return self._write_sample(tensor, values, picks)
        if _fills_storage(tensor) and _fills_storage(values) and values.stride() == tensor.stride():
            self._keep_whole(tensor, values)
            return
        entry = self._whole_entry(tensor)
        if entry is None:
            return self._write_sample(tensor, values, everything(tensor.shape))
        _like(tensor, entry.values).copy_(values)
        self._note_real(entry, tensor)

    def reset(self, tensor: torch.Tensor) -> None:
        """The real tensor has just been written, and is its own shadow. The rest of its storage keeps what it has."""
        if tensor.is_complex() and can_shadow(tensor):
            return self.reset(torch.view_as_real(tensor))
        if not self.has(tensor):
            return
        is_part = can_shadow(tensor) and not _fills_storage(tensor)
        entry = self._entry_of(tensor) if is_part else None
        if entry is not None and entry.picks is not None:
            self._check_sample(entry, entry.picks, tensor, is_expected=True)
            return
        entry = self._whole_entry(tensor) if is_part else None
        if entry is None:
            return self.forget(tensor)
        _like(tensor, entry.values).copy_(tensor.detach())
        self._note_real(entry, tensor)

    def borrow(self, cast: torch.Tensor, weight: torch.Tensor) -> None:
        """A float32 weight stands for its cast, which has its strides, for as long as it lives. It takes no memory."""
        self.forget(cast)
        source = weight.untyped_storage()
        self._lenders.add(source)
        loan = _Loan(weakref.ref(source), source.nbytes(), int(weight.storage_offset()), cast.dtype)
        self._loans[cast.untyped_storage()] = loan

    def before_write(self, tensor: torch.Tensor) -> None:
        """A weight that is about to change can no longer stand for its casts, so they get a copy."""
        source = tensor.untyped_storage()
        if source not in self._lenders:
            return
        self._lenders.discard(source)
        for storage, loan in list(self._loans.items()):
            if loan.storage() is source:
                cast = _flat(storage, loan.dtype)
                if self._whole_entry(cast) is None:
                    self.forget(cast)

    def defer(self, tensor: torch.Tensor, error: torch.Tensor) -> None:
        """When the tensor is first read, its shadow is its values less this error."""
        if tensor.is_contiguous() and _fills_storage(tensor):
            self._deferred[tensor.untyped_storage()] = error.flatten()

    def latest(self, most: int) -> list[tuple[torch.Tensor, Sample]]:
        """The last storages that got a shadow and still live, if the store `keeps_real`. Do not read them."""
        found = []
        for storage, entry in list(self._entries.items())[-most:]:
            if entry.real is None or storage.nbytes() != entry.storage_bytes:
                continue
            if entry.picks is not None:
                found.append((_flat(storage, entry.dtype), Sample(entry.picks, entry.real, entry.values)))
                continue
            found.append(
                (_flat(storage, entry.dtype), Sample(everything(entry.values.shape), entry.real, entry.values))
            )
        return found

    def forget(self, tensor: torch.Tensor) -> None:
        """All of its storage."""
        storage = tensor.untyped_storage()
        for table in (self._entries, self._loans, self._deferred):
            if storage in table:
                del table[storage]

    def clear(self) -> None:
        for table in (self._entries, self._loans, self._deferred):
            table.clear()

    def _entry_of(self, tensor: torch.Tensor) -> _Entry | None:
        storage = tensor.untyped_storage()
        if storage in self._deferred:
            error = self._deferred.pop(storage)
            self._keep_whole(tensor, _all_of(tensor).to(error.dtype) - error)
        entry = self._entries.get(storage)
        if entry is None or entry.dtype != tensor.dtype or entry.storage_bytes != storage.nbytes():  # FSDP resizes them
            return None
        if entry.values.numel() > _SMALL:  # the small ones go last anyway
            self._entries[storage] = self._entries.pop(storage)
        return entry

    def _lent_to(self, cast: torch.Tensor) -> torch.Tensor | None:
        loan = self._loans.get(cast.untyped_storage())
        source = None if loan is None else loan.storage()
        if loan is None or source is None or source.nbytes() != loan.storage_bytes or loan.dtype != cast.dtype:
            return None
        blank = torch.empty(0, dtype=torch.float32, device=cast.device)
        return blank.set_(source, loan.offset + cast.storage_offset(), cast.shape, cast.stride())

    def _whole_entry(self, tensor: torch.Tensor) -> _Entry | None:
        """That of its whole storage, made if the budget allows."""
        entry = self._entry_of(tensor)
        if entry is not None and entry.picks is None:
            return entry
        everywhere = _all_of(tensor)
        if everywhere.numel() * 4 > self.budget * _WHOLE_SHARE:
            return None
        lent = self._lent_to(everywhere)
        values = everywhere.to(wide(tensor.dtype), copy=True) if lent is None else lent.clone()
        return self._keep_whole(tensor, values)

    def _keep_whole(self, tensor: torch.Tensor, values: torch.Tensor) -> _Entry:
        real = None
        if self._keeps_real:
            real = (tensor if values.shape == tensor.shape else _all_of(tensor)).clone()
        entry = self._keep(tensor, values, None, real)
        entry.fingerprint = _fingerprint(tensor).clone()
        return entry

    def _write_sample(self, tensor: torch.Tensor, values: torch.Tensor, picks: Picks) -> None:
        """A storage has one sample: of the largest part of it that has been written."""
        entry = self._entry_of(tensor)
        if entry is not None and entry.picks is not None and tensor.numel() < torch.Size(entry.layout.shape).numel():
            return self._check_sample(entry, entry.picks, tensor, is_expected=True)
        real = take(tensor.detach(), picks)
        is_view = all(isinstance(index, range) for index in picks)
        own = values if _fills_storage(values) else values.clone()  # a view would keep all that was computed
        self._keep(tensor, own, picks, real.clone() if is_view else real)

    def _keep(
        self, tensor: torch.Tensor, values: torch.Tensor, picks: Picks | None, real: torch.Tensor | None
    ) -> _Entry:
        if self.has(tensor):
            self.forget(tensor)
        storage = tensor.untyped_storage()
        entry = _Entry(values, tensor.dtype, storage.nbytes(), Layout.of(tensor), self._freed, picks, real)
        self._bytes += entry.bytes
        while self.bytes > self.budget and self._entries:
            large = (key for key, each in self._entries.items() if each.values.numel() > _SMALL)
            oldest = next(large, next(iter(self._entries)))
            del self._entries[oldest]
            self.dropped.add(oldest)
        self._entries[storage] = entry
        return entry

    def _note_real(self, entry: _Entry, tensor: torch.Tensor) -> None:
        entry.fingerprint = _fingerprint(tensor).clone()
        if entry.real is not None:
            _like(tensor, entry.real).copy_(tensor.detach())

    def _check_whole(self, entry: _Entry, tensor: torch.Tensor) -> None:
        """If something has written to the storage unseen, the real values take the shadow's place."""
        assert entry.fingerprint is not None
        now = _fingerprint(tensor)
        if tensor.is_cpu and torch.equal(now, entry.fingerprint):
            return
        differs, real = (
            (now != entry.fingerprint).any(),
            tensor.as_strided(entry.values.shape, entry.values.stride(), 0),
        )
        mended = torch.empty_strided(real.shape, real.stride(), dtype=entry.values.dtype, device=real.device)
        entry.values, entry.fingerprint = torch.where(differs, _promotable(real), entry.values, out=mended), now.clone()
        if entry.real is not None:
            entry.real.copy_(real)
        if self._on_overwritten:
            self._on_overwritten(tensor, differs)

    def _check_sample(self, entry: _Entry, picks: Picks, tensor: torch.Tensor, *, is_expected: bool = False) -> None:
        """The same, for each value of a sample."""
        assert entry.real is not None
        real = take(tensor.detach().as_strided(*entry.layout), picks)
        now, before = _bits(real), _bits(entry.real)
        if tensor.is_cpu and torch.equal(now, before):
            return
        differs = now != before
        entry.values, entry.real = torch.where(differs, _promotable(real), entry.values), real.clone()
        if self._on_overwritten and not is_expected:
            self._on_overwritten(tensor, differs.any())

    def _sample_in(self, entry: _Entry, picks: Picks, tensor: torch.Tensor) -> Sample | None:
        self._check_sample(entry, picks, tensor)
        assert entry.real is not None
        layout = Layout.of(tensor)
        if layout == entry.layout:
            return Sample(picks, entry.real, entry.values)
        found = translate(entry.layout, picks, layout)
        if found is None or 0 in shape_of(found.picks):
            return None
        return Sample(found.picks, found.apply(entry.real), found.apply(entry.values))


def _fills_storage(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == tensor.nbytes


def _like(tensor: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _all_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)


def _flat(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _promotable(real: torch.Tensor) -> torch.Tensor:
    """torch promotes no 8-bit float."""
    return real.float() if is_8_bit(real.dtype) else real


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """So that a NaN equals itself."""
    return tensor.view(_BITS[tensor.itemsize])


def _fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    length = tensor.untyped_storage().nbytes() // tensor.itemsize
    step = max(1, length // _FINGERPRINT) | 1
    return _bits(tensor).as_strided(((length - 1) // step + 1,), (step,), 0)
